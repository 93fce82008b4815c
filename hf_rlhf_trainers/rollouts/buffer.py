"""The episodes of one rollout, as training needs them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..data.collators import SFTDataCollator
from ..kernels.cross_entropy import IGNORE_INDEX
from .sampling import Episode

TOKEN_COLUMNS = ("input_ids", "attention_mask", "labels")


def episode_batch(episodes: Sequence[Episode], encoder_decoder: bool) -> dict[str, Tensor]:
    """Right-padded `input_ids`, `attention_mask` and `labels`, with a label on each action, as for fine-tuning."""
    if encoder_decoder:
        return SFTDataCollator()([{"input_ids": each.prompt.ids, "labels": each.ids} for each in episodes])
    rows = [
        {"input_ids": each.prompt.ids + each.ids, "labels": [IGNORE_INDEX] * len(each.prompt.ids) + each.ids}
        for each in episodes
    ]
    return SFTDataCollator()(rows)


def by_action(rows: Sequence[Mapping[str, Any]], name: str) -> Tensor:
    """[episodes, actions] the list that each row has under `name`, filled with 0."""
    return pad_sequence([torch.tensor(row[name]) for row in rows], batch_first=True)


class Buffer:
    """An `episode_batch` of all processes' episodes, and numbers [episodes, actions] for their actions.

    It is on the CPU, and holds no graph and nothing as wide as the vocabulary.
    """

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = {name: tensor.detach().cpu() for name, tensor in tensors.items()}

    def __len__(self) -> int:
        return len(self.tensors["labels"])

    def batch(self, episodes: list[int]) -> dict[str, Tensor]:
        """These episodes, without the padding that only others need. For none, one row without an action."""
        batch = {name: tensor[episodes or [0]] for name, tensor in self.tensors.items()}
        labelled = batch["labels"] != IGNORE_INDEX
        widths = dict.fromkeys(batch, int(labelled.sum(1).max()) if episodes else 0)
        widths |= dict.fromkeys(TOKEN_COLUMNS, int(batch["attention_mask"].sum(1).max()))
        widths["labels"] = int(labelled.any(0).nonzero().max()) + 1
        batch["labels"] = batch["labels"] if episodes else torch.full_like(batch["labels"], IGNORE_INDEX)
        return {name: tensor[:, : widths[name]] for name, tensor in batch.items()}
