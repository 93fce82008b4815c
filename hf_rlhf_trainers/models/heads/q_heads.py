"""A V head, Q heads, and targets that follow those."""

import copy

import torch
from torch import Tensor, nn

from ...distributed.sharding import gathered
from .value import Fp32Linear, new_layers


class QHead(nn.Sequential):
    """H to 2H, ReLU, and 2H to a Q value for each token of the vocabulary, in fp32."""

    def __init__(self, width: int, vocabulary: int) -> None:
        widening = Fp32Linear(width, 2 * width, dtype=torch.float32)
        super().__init__(widening, nn.ReLU(), _TokenLinear(2 * width, vocabulary, dtype=torch.float32))

    def forward(self, states: Tensor, tokens: Tensor | None = None) -> Tensor:
        """`states` [n, H] to [n, vocabulary], or to [n] for `tokens` [n] alone."""
        widening, activation, projection = self
        return projection(activation(widening(states)), tokens)


class ILQLHeads(nn.Module):
    """The heads, under the names that trlx gives them.

    Attributes:
        v_head: An MLP from a state to its value.
        q_heads: One or two `QHead`s.
        target_q_heads: Frozen copies of those, which `move_targets` brings closer to them.
    """

    def __init__(self, width: int, vocabulary: int, count: int) -> None:
        super().__init__()
        self.v_head = new_layers(width, is_mlp=True)
        self.q_heads = nn.ModuleList(QHead(width, vocabulary) for _ in range(count))
        self.target_q_heads = copy.deepcopy(self.q_heads).requires_grad_(False)

    def value(self, states: Tensor) -> Tensor:
        """[n, H] to [n]."""
        return self.v_head(states).squeeze(-1)

    @torch.no_grad()
    def target_q(self, states: Tensor, tokens: Tensor | None = None) -> Tensor:
        """The lower of the targets' Q values, against overestimation. The shapes are `QHead`'s."""
        return torch.stack([head(states, tokens) for head in self.target_q_heads]).amin(0)

    @torch.no_grad()
    def move_targets(self, share: float, seed: int = 0) -> None:
        """Move the targets this `share` of the way to the Q heads. Under sharding, every process must call it."""
        targets, sources = (heads.state_dict(keep_vars=True).values() for heads in (self.target_q_heads, self.q_heads))
        for target, source in zip(targets, sources, strict=True):
            with gathered([target, source], to_change=True):
                moved = target.float().lerp(source.float(), share)
                target.copy_(_rounded_at_random(moved, seed) if target.dtype == torch.bfloat16 else moved)


class _TokenLinear(Fp32Linear):
    def forward(self, states: Tensor, tokens: Tensor | None = None) -> Tensor:
        if tokens is None:
            return super().forward(states)
        tokens = tokens.to(self.weight.device)
        # `index_select` keeps no weight for backward, which ZeRO-3 would have released.
        rows, bias = (each.index_select(0, tokens).float() for each in (self.weight, self.bias))
        return (rows * states).sum(-1) + bias


def _rounded_at_random(values: Tensor, seed: int) -> Tensor:
    """DeepSpeed holds the targets in bf16, where rounding to the nearest would undo every small step."""
    generator = torch.Generator(values.device).manual_seed(seed)
    noise = torch.randint(1 << 16, values.shape, generator=generator, dtype=torch.int32, device=values.device)
    return ((values.view(torch.int32) + noise) & -(1 << 16)).view(torch.float32)
