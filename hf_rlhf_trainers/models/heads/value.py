"""Heads that give one number for each token, in fp32."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import PreTrainedConfig

from ...checkpoints.formats import StoredHead
from ...checkpoints.tensor_files import check_complete
from ...distributed.sharding import load_state, meta_state_dict
from ...introspection import final_width

HEAD_TYPES = ("linear", "mlp")


class Fp32Linear(nn.Linear):
    """A linear layer that computes in fp32 under autocast too, and after its model was cast to half precision."""

    def reset_parameters(self) -> None:
        """Start at a deviation of 1 / sqrt(inputs + 1), as in Stiennon et al. 2020's code, and a zero bias."""
        nn.init.normal_(self.weight, std=(self.in_features + 1) ** -0.5)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, states: Tensor) -> Tensor:
        """[..., inputs] to [..., outputs]."""
        bias = None if self.bias is None else self.bias.float()
        with torch.autocast(self.weight.device.type, enabled=False):
            return linear(states.to(self.weight.device, torch.float32), self.weight.float(), bias)


class ValueHead(nn.Module):
    """Maps a language model's last hidden state [..., H] to values [..., 1], in fp32.

    Args:
        config: The model's config, or the width H itself.
        value_head_type: `linear`, or `mlp` for H to 2H, ReLU, 2H to 1.
        summary_dropout_prob: Dropout on the states. There is none unless this is given, whatever the config says.
    """

    def __init__(
        self,
        config: PreTrainedConfig | int,
        *,
        value_head_type: str = "linear",
        summary_dropout_prob: float | None = None,
    ) -> None:
        super().__init__()
        if value_head_type not in HEAD_TYPES:
            raise ValueError(f"value_head_type must be one of {HEAD_TYPES}; got {value_head_type!r}.")
        self.summary_dropout_prob = summary_dropout_prob
        self.dropout = nn.Dropout(summary_dropout_prob) if summary_dropout_prob else nn.Identity()
        width = config if isinstance(config, int) else final_width(config)
        self.summary = new_layers(width, is_mlp=value_head_type == "mlp")

    def forward(self, hidden_states: Tensor) -> Tensor:
        """Map hidden states [..., H] to values [..., 1]."""
        return self.summary(self.dropout(hidden_states.float()))


def new_layers(width: int, is_mlp: bool = False, bias: bool = True) -> nn.Module:
    """One layer or an MLP, from `width` inputs to one output."""
    if not is_mlp:
        return Fp32Linear(width, 1, bias=bias, dtype=torch.float32)
    return nn.Sequential(Fp32Linear(width, 2 * width, dtype=torch.float32), nn.ReLU(), new_layers(2 * width))


def stored_layers(stored: StoredHead, width: int) -> nn.Module:
    """The layers that `stored` has the weights of."""
    is_mlp = any(name[0].isdigit() for name in stored.tensors)
    layers = new_layers(width, is_mlp, bias="bias" in stored.tensors or stored.name == "v_head")
    load_layers(layers, stored)
    return layers


def load_layers(layers: nn.Module, stored: StoredHead) -> None:
    """Load all of `layers`, or raise an error that names the file."""
    expected = meta_state_dict(layers)
    check_complete(stored.file, stored.tensors, expected)
    if surplus := sorted(stored.tensors.keys() - expected.keys()):
        raise ValueError(f"{stored.file} has the head weights {surplus}, which this value head does not have.")
    load_state(layers, stored.tensors)
