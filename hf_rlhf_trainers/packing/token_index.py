"""Where the distinct tokens of padded rows lie."""

from dataclasses import dataclass

from torch import Tensor

from ..host import on_host, to_device


@dataclass(frozen=True)
class TokenIndex:
    """Moves values between padded rows and their N distinct tokens.

    Values have `dims` leading dimensions for their tokens. With two, they are [rows, width, ...] and [1, N, ...]. With
    one they are [rows x width, ...] and [N, ...], and with three [rows, 1, width, ...] and [1, 1, N, ...].

    Attributes:
        tokens: [rows, width] which of the N each place holds. Padding may hold any.
        places: [N] one place of each, counted row after row.
    """

    tokens: Tensor
    places: Tensor

    @classmethod
    def of(cls, tokens: Tensor, attention_mask: Tensor, count: int) -> "TokenIndex":
        """From which of `count` tokens each true place of `attention_mask` [rows, width] holds, row after row."""
        device, tokens, mask = attention_mask.device, on_host(tokens), on_host(attention_mask)
        attended = mask.flatten().nonzero()[:, 0]
        places = tokens.new_zeros(count).scatter_reduce(0, tokens, attended, "amin", include_self=False)
        return cls(
            to_device(tokens.new_zeros(mask.shape).masked_scatter(mask, tokens), device), to_device(places, device)
        )

    @property
    def saves(self) -> bool:
        """Whether there are fewer tokens than places."""
        return len(self.places) < self.tokens.numel()

    def padded_shape(self, dims: int) -> tuple[int, ...]:
        """How the shape of padded values starts."""
        rows, width = self.tokens.shape
        return ((rows * width,), (rows, width), (rows, 1, width))[dims - 1]

    def distinct_shape(self, dims: int) -> tuple[int, ...]:
        """How the shape of distinct values starts."""
        return (1, 1, len(self.places))[-dims:]

    def gather(self, padded: Tensor, dims: int = 2) -> Tensor:
        """One copy of each token's values."""
        distinct = padded.flatten(0, dims - 1).index_select(0, self.places.to(padded.device))
        return distinct.unflatten(0, self.distinct_shape(dims))

    def expand(self, distinct: Tensor, dims: int = 2) -> Tensor:
        """Each token's values in all its places."""
        padded = distinct.flatten(0, dims - 1).index_select(0, self.tokens.flatten().to(distinct.device))
        return padded.unflatten(0, self.padded_shape(dims))
