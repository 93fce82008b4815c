"""The episodes of one rollout as tensors, for training and for checkpoints."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..data.batches import TOKEN_INPUTS, TokenBatch
from ..data.collators import SFTDataCollator
from ..data.fields import read_fp32
from ..kernels.cross_entropy import IGNORE_INDEX
from .types import Advantages, Episode, Rollout, RolloutBatch

_COLUMN_PREFIX = "columns."


def episode_tokens(episodes: Sequence[Episode], encoder_decoder: bool) -> TokenBatch:
    """Right-padded rows with a label on each chosen token, as for fine-tuning."""
    rows = []
    for episode in episodes:
        prompt, ids, mask = episode.prompt.ids, episode.trajectory.token_ids, episode.trajectory.loss_mask
        labels = [token if is_chosen else IGNORE_INDEX for token, is_chosen in zip(ids, mask, strict=True)]
        if not encoder_decoder:
            rows.append({"input_ids": prompt + ids, "labels": [IGNORE_INDEX] * len(prompt) + labels})
        elif all(mask):
            rows.append({"input_ids": prompt, "labels": labels})
        else:
            raise ValueError("An encoder-decoder's decoder reads its own labels, so a loss_mask can have no gap.")
    return TokenBatch(SFTDataCollator()(rows), encoder_decoder)


def make_rollout(episodes: list[Episode], loss_mask: Tensor, columns: Sequence[str]) -> Rollout:
    """Put the episodes' numbers side by side."""
    rows = {name: [torch.tensor(each.measures[name]).float() for each in episodes] for name in episodes[0].measures}
    measures = {name: pad_sequence(each, batch_first=True) for name, each in rows.items()}
    return Rollout(
        episodes,
        rewards=torch.tensor([each.reward for each in episodes], dtype=torch.float64),
        stopped=torch.tensor([bool(each.trajectory.stopped) for each in episodes]),
        loss_mask=loss_mask,
        logprobs=measures["log_probs"],
        sampler_logprobs=measures["sampler_log_probs"],
        reference_logprobs=measures.get("reference_log_probs"),
        values=measures.get("values"),
        columns={key: torch.tensor([read_fp32(each.prompt.columns[key], key) for each in episodes]) for key in columns},
    )


def rollout_tensors(tokens: TokenBatch, rollout: Rollout, advantages: Advantages) -> dict[str, Tensor]:
    """All that training needs of a rollout, under the names that a checkpoint has. It holds no graph."""
    given = {"advantages": advantages.advantages, "returns": advantages.returns, "weights": advantages.weights}
    for name, values in given.items():
        if values is not None and values.shape != rollout.loss_mask.shape:
            shapes = list(rollout.loss_mask.shape), list(values.shape)
            raise ValueError(f"The {name} must be like the rollout's loss_mask, {shapes[0]}; got {shapes[1]}.")
    given = {name: None if each is None else each.cpu().where(rollout.loss_mask, 0) for name, each in given.items()}
    given |= {"log_probs": rollout.logprobs, "sampler_log_probs": rollout.sampler_logprobs}
    given |= {"reference_log_probs": rollout.reference_logprobs, "values": rollout.values}
    given |= {_COLUMN_PREFIX + name: values for name, values in rollout.columns.items()}
    numbers = ((name, values.detach()) for name, values in given.items() if values is not None)
    return {**tokens.inputs, **{name: values.to("cpu", torch.float32, copy=True) for name, values in numbers}}


def select_episodes(tensors: Mapping[str, Tensor], episodes: list[int], encoder_decoder: bool) -> dict[str, Tensor]:
    """Some of `rollout_tensors`, without the padding that only others need. For none, one row without a label."""
    batch = {name: tensor[episodes or [0]] for name, tensor in tensors.items()}
    chosen = int((batch["labels"] != IGNORE_INDEX).sum(1).max())
    widths = dict.fromkeys(batch, chosen if episodes else 0)
    widths |= dict.fromkeys(TOKEN_INPUTS, int(batch["attention_mask"].sum(1).max()))
    widths |= {"labels": chosen} if encoder_decoder else {}
    batch["labels"] = batch["labels"] if episodes else torch.full_like(batch["labels"], IGNORE_INDEX)
    return {name: tensor[:, : widths[name]] if tensor.dim() == 2 else tensor for name, tensor in batch.items()}


def read_episodes(inputs: Mapping[str, Tensor], encoder_decoder: bool, columns: Sequence[str]) -> RolloutBatch:
    """What `select_episodes` gave, as a record."""
    return RolloutBatch(
        {name: inputs[name] for name in TOKEN_INPUTS},
        encoder_decoder,
        {name: inputs[_COLUMN_PREFIX + name] for name in columns},
        advantages=inputs["advantages"],
        old_logprobs=inputs["log_probs"],
        sampler_logprobs=inputs.get("sampler_log_probs", inputs["log_probs"]),  # A checkpoint need not have them apart.
        reference_logprobs=inputs.get("reference_log_probs"),
        values=inputs.get("values"),
        returns=inputs.get("returns"),
        weights=inputs.get("weights"),
    )
