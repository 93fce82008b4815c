"""The episodes of one rollout as tensors, for training and for checkpoints."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..data.batches import TOKEN_INPUTS, TokenBatch
from ..data.branches import BRANCH_COUNTS, cut, sum_branches
from ..data.collators import SFTDataCollator
from ..data.fields import read_fp32
from ..data.tokenizing import Branch
from ..forward.paths import ComputePath, Strategy
from ..forward.readouts.language import TokenOutputs
from ..forward.splitting import BatchSplitter
from ..host import on_host, select, spread, to_device
from ..kernels.cross_entropy import IGNORE_INDEX
from .types import Advantages, Episode, Rollout, RolloutBatch

_COLUMN_PREFIX = "columns."


def episode_tokens(episodes: Sequence[Episode], encoder_decoder: bool) -> TokenBatch:
    """Right-padded rows with a label on each chosen token, as for fine-tuning. For no episode, a stand-in."""
    stand_in = Branch([0, 0], [0] if encoder_decoder else [IGNORE_INDEX, 0])  # A decoder's labels have no gap.
    groups = [_rows(episode, encoder_decoder) for episode in episodes] or [[stand_in]]
    rows = [row._asdict() for group in groups for row in group]
    counts = torch.tensor(list(map(len, groups))) if len(rows) > len(groups) else None
    return TokenBatch(SFTDataCollator()(rows), encoder_decoder, branch_counts=counts)


def _rows(episode: Episode, encoder_decoder: bool) -> list[Branch]:
    prompt, trajectory = episode.prompt.ids, episode.trajectory
    if episode.prompt.branches:
        return list(episode.prompt.branches)
    if episode.turns is not None:
        return episode.turns.branches
    if not encoder_decoder:
        return [Branch(prompt + trajectory.token_ids, [IGNORE_INDEX] * len(prompt) + trajectory.labels)]
    if not all(trajectory.loss_mask):
        raise ValueError(
            "With an encoder-decoder model, a trajectory's loss_mask can have no gap: it must be true for every token."
        )
    return [Branch(prompt, trajectory.labels)]


def batch_on(batch: TokenBatch, device: torch.device) -> TokenBatch:
    """What `episode_tokens` gave, on that device."""
    counts = None if batch.branch_counts is None else to_device(batch.branch_counts, device)
    return replace(
        batch, inputs={name: to_device(each, device) for name, each in batch.inputs.items()}, branch_counts=counts
    )


def episode_rewards(episodes: Sequence[Episode]) -> Tensor:
    """[episodes] in fp64, with NaN for those that have no reward."""
    return torch.tensor([torch.nan if each.reward is None else each.reward for each in episodes], dtype=torch.float64)


def make_rollout(episodes: list[Episode], loss_mask: Tensor, columns: Sequence[str]) -> Rollout:
    """Put the episodes' numbers side by side."""
    rows = {name: [torch.tensor(each.measures[name]).float() for each in episodes] for name in episodes[0].measures}
    measures = {name: pad_sequence(each, batch_first=True) for name, each in rows.items()}
    rewards = episode_rewards(episodes)
    return Rollout(
        episodes,
        rewards=rewards.nan_to_num(rewards.nanmean().nan_to_num().item()),
        scored=~rewards.isnan(),
        stopped=torch.tensor([bool(each.trajectory.stopped) for each in episodes]),
        loss_mask=loss_mask,
        logprobs=measures["log_probs"],
        sampler_logprobs=measures["sampler_log_probs"],
        reference_logprobs=measures.get("reference_log_probs"),
        values=measures.get("values"),
        columns={key: torch.tensor([read_fp32(each.prompt.columns[key], key) for each in episodes]) for key in columns},
    )


def rollout_tensors(
    tokens: TokenBatch, rollout: Rollout, advantages: Advantages, importance_weights: Tensor | None
) -> dict[str, Tensor]:
    """All that training needs of a rollout, under the names that a checkpoint has. It holds no graph."""
    given = {"advantages": advantages.advantages, "returns": advantages.returns, "weights": advantages.weights}
    for name, values in given.items():
        if values is not None and values.shape != rollout.loss_mask.shape:
            shapes = list(rollout.loss_mask.shape), list(values.shape)
            raise ValueError(
                f"The {name} must have the shape of the rollout's loss_mask, {shapes[0]}; got {shapes[1]}."
            )
    given["advantages"] = advantages.advantages.cpu().where(rollout.scored[:, None], 0)
    given["importance_weights"] = importance_weights
    given = {name: None if each is None else each.cpu().where(rollout.loss_mask, 0) for name, each in given.items()}
    given |= {"log_probs": rollout.logprobs, "sampler_log_probs": rollout.sampler_logprobs}
    given |= {"reference_log_probs": rollout.reference_logprobs, "values": rollout.values}
    given |= {_COLUMN_PREFIX + name: values for name, values in rollout.columns.items()}
    numbers = ((name, values.detach()) for name, values in given.items() if values is not None)
    branches = {} if tokens.branch_counts is None else {BRANCH_COUNTS: tokens.branch_counts}
    return {
        **tokens.inputs,
        **branches,
        **{name: values.to("cpu", torch.float32, copy=True) for name, values in numbers},
    }


def select_episodes(tensors: Mapping[str, Tensor], episodes: list[int], encoder_decoder: bool) -> dict[str, Tensor]:
    """Some of `rollout_tensors`, without the padding that only others need. For none, one row without a label."""
    taken = rows = episodes or [0]
    if BRANCH_COUNTS in tensors:
        branches = cut(range(len(tensors["labels"])), tensors[BRANCH_COUNTS].tolist())
        rows = [row for episode in taken for row in branches[episode]]
    batch = {name: tensor[rows if name in TOKEN_INPUTS else taken] for name, tensor in tensors.items()}
    chosen = int(sum_branches((batch["labels"] != IGNORE_INDEX).sum(1), batch.get(BRANCH_COUNTS)).max())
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
        branch_counts=inputs.get(BRANCH_COUNTS),
        advantages=inputs["advantages"],
        old_logprobs=inputs["log_probs"],
        sampler_logprobs=inputs.get("sampler_log_probs", inputs["log_probs"]),  # A checkpoint need not have them apart.
        reference_logprobs=inputs.get("reference_log_probs"),
        values=inputs.get("values"),
        returns=inputs.get("returns"),
        weights=inputs.get("weights"),
        importance_weights=inputs.get("importance_weights"),
        old_entropy=inputs.get("entropy"),
    )


def outputs_where_advantaged(batch: RolloutBatch, run: Callable[[TokenBatch], TokenOutputs]) -> TokenOutputs:
    """Run only the episodes that have an advantage. The others get the batch's old numbers, and else zeros."""
    mask = on_host(batch.loss_mask)
    if (is_run := on_host(batch.advantages).any(1)).all():
        return run(batch)
    if is_run.any():
        part = run(BatchSplitter(batch, ComputePath(Strategy.PADDED)).part(is_run.nonzero()[:, 0].tolist()).batch)
    else:  # The optimizer and the other processes still expect a gradient, of 0, for every weight.
        part = run(batch_on(episode_tokens([], batch.encoder_decoder), batch.device))
    places, count = mask & is_run[:, None], int(mask[is_run].sum())
    logprobs, entropy = (spread(select(each, part.loss_mask)[:count], places) for each in (part.logprobs, part.entropy))
    is_new = to_device(places, batch.device)
    logprobs = logprobs.where(is_new, batch.old_logprobs)
    entropy = entropy if batch.old_entropy is None else entropy.where(is_new, batch.old_entropy)
    states = spread(part.hidden_states[:count].detach().T, places[mask]).T
    return TokenOutputs(batch.loss_mask, logprobs, entropy, select(batch.targets, batch.has_target), states)
