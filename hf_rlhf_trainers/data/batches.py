"""A collated batch as a record, and taken apart again."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import compress

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..host import on_host, spread, to_device, via_host
from ..kernels.cross_entropy import IGNORE_INDEX
from ..losses.preference import ABSENT, Comparisons, comparisons
from ..packing.packed_batch import PackedBatch
from .branches import BRANCH_COUNTS, cut, sum_branches
from .collators import SFTDataCollator
from .processors.sft import Source
from .ranking import shared_start
from .truncation import split_at_answer

TOKEN_INPUTS = ("input_ids", "attention_mask", "labels")


@dataclass(frozen=True)
class TokenBatch:
    """A padded batch, as the `loss` of a `BaseTrainer` or an `SFTTrainer` gets it.

    Attributes:
        inputs: The model's keyword arguments, as the collator returned them.
        encoder_decoder: If True, `labels` are the decoder's output. If False, they line up with `input_ids`.
        columns: The trainer's `loss_columns` by name, each [examples].
        share_prefixes: Whether a prefix that rows share may be computed once. It is False if each row gets its own
            noise, as with NEFTune.
        branch_counts: [examples] how many adjacent rows each example has, if a conversation has branches. If None, each
            example is one row.
        groups: [examples] on the CPU. Examples with the same number, such as the two sides of a pair, stay in the same
            forward pass.
        token_weights: [examples, tokens] like `loss_mask`: a factor for each token when log-probabilities are summed.
            If None, all are 1.
    """

    inputs: Mapping[str, Tensor]
    encoder_decoder: bool = False
    columns: Mapping[str, Tensor] = field(default_factory=dict)
    share_prefixes: bool = True
    branch_counts: Tensor | None = None
    groups: Tensor | None = None
    token_weights: Tensor | None = None

    @property
    def input_ids(self) -> Tensor:
        """[rows, width] the padded token ids."""
        return self.inputs["input_ids"]

    @property
    def labels(self) -> Tensor:
        """[rows, length] the target token ids, and -100 where there is no loss."""
        return self.inputs["labels"]

    @property
    def device(self) -> torch.device:
        """Where its tensors are."""
        return next(each.device for each in self.inputs.values() if isinstance(each, Tensor))

    @cached_property
    def attention_mask(self) -> Tensor:
        """[rows, width], true where `input_ids` is not padding."""
        return token_mask(self.inputs)

    @property
    def extra_inputs(self) -> dict[str, Tensor]:
        """The `inputs` besides ids, mask and labels."""
        return {name: each for name, each in self.inputs.items() if name not in TOKEN_INPUTS and each is not None}

    @cached_property
    def targets(self) -> Tensor:
        """Like `labels`, what the logits at each position should predict."""
        if self.encoder_decoder:
            return self.labels
        return via_host(lambda labels: pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX), self.labels)

    @cached_property
    def has_target(self) -> Tensor:
        """Like `labels`, true where the logits predict a label."""
        return via_host(lambda targets: targets != IGNORE_INDEX, self.targets)

    @cached_property
    def target_counts(self) -> Tensor:
        """[examples] the number of tokens that have a loss, over all of a conversation's branches."""
        counts = None if self.branch_counts is None else on_host(self.branch_counts)
        return via_host(lambda has_target: sum_branches(has_target.sum(1), counts), self.has_target)

    @cached_property
    def loss_mask(self) -> Tensor:
        """[examples, tokens], true in the first `target_counts` columns of each example. Losses have this shape."""
        return via_host(lambda counts: torch.arange(int(counts.max())) < counts[:, None], self.target_counts)

    def summed(self, logprobs: Tensor) -> Tensor:
        """[examples] the sums of `logprobs`, which are like `loss_mask`, under the `token_weights`."""
        return (logprobs if self.token_weights is None else logprobs * self.token_weights).sum(1)

    def packed(self, pack: Callable[[Tensor, Tensor, bool], PackedBatch] = PackedBatch) -> PackedBatch:
        """Its distinct tokens, which a policy and its reference thus work out only once."""
        if pack not in self._packings:
            self._packings[pack] = pack(self.input_ids, self.attention_mask, self.share_prefixes)
        return self._packings[pack]

    @cached_property
    def _packings(self) -> dict[object, PackedBatch]:
        return {}

    @cached_property
    def irregularity(self) -> str | None:
        """What keeps a labelled batch from being rows with padding at their ends, or None."""
        if "input_ids" not in self.inputs:
            return "the batch has no input_ids"
        if self.encoder_decoder:
            is_hidden = (on_host(self.has_target) & ~on_host(decoder_mask(self.inputs))).any()
            return "some labels in the batch would be predicted from padding" if is_hidden else None
        shape, given = self.input_ids.shape, self.inputs.get("attention_mask")
        if len(shape) != 2 or self.labels.shape != shape or (given is not None and given.shape != shape):
            return "the batch's input_ids, attention_mask and labels differ in shape"
        if given is None:
            return None
        mask, given, has_target = map(on_host, (self.attention_mask, given, self.has_target))
        starts = mask[:, 0] + (mask[:, 1:] & ~mask[:, :-1]).sum(1)
        if (starts > 1).any() or (mask & (given != 1)).any():
            return "the batch's attention_mask has gaps, or values other than 0 and 1"
        return "some labels in the batch would be predicted from padding" if (has_target & ~mask).any() else None


@dataclass(frozen=True)
class PreferenceBatch:
    """A padded batch of pairs or ranked responses, as the `loss` of a `PreferenceTrainer` gets it.

    Each response is a row: first every example's first response, then every example's second, and so on.

    Attributes:
        inputs: The dict that `PairwiseDataCollator` returned.
        encoder_decoder: Whether the batch is for an encoder-decoder model.
        example_columns: The trainer's `loss_columns` by name, each [examples].
    """

    inputs: Mapping[str, Tensor]
    encoder_decoder: bool = False
    example_columns: Mapping[str, Tensor] = field(default_factory=dict)

    @cached_property
    def ranks(self) -> Tensor:
        """[examples, K], where 0 is best, and -100 is an absent response."""
        return batch_ranks(self.inputs)

    @cached_property
    def comparisons(self) -> Comparisons:
        """Every pair of a better and a worse response."""
        return comparisons(self.ranks)

    @cached_property
    def comparison_counts(self) -> Tensor:
        """[examples] the number of comparisons in each example."""
        return via_host(partial(torch.bincount, minlength=len(self.ranks)), self.comparisons.example)

    @cached_property
    def tokens(self) -> TokenBatch:
        """The rows for a language model, with labels on what is scored."""
        inputs = response_batch(self.inputs, self.encoder_decoder)
        return TokenBatch(
            inputs, self.encoder_decoder, branch_counts=self.inputs.get(BRANCH_COUNTS), groups=self.owners
        )

    @property
    def owners(self) -> Tensor:
        """[responses] on the host, the example that each belongs to."""
        return (on_host(self.ranks).T != ABSENT).nonzero()[:, 1]

    @property
    def columns(self) -> dict[str, Tensor]:
        """The trainer's `loss_columns`, [comparisons] each."""
        return {name: values[self.comparisons.example] for name, values in self.example_columns.items()}

    @property
    def margin(self) -> Tensor | float:
        """[comparisons] the `margin` column of each comparison's example, or 0 without one."""
        margin = self.inputs.get("margin", self.example_columns.get("margin"))
        return 0.0 if margin is None else margin.float().flatten()[self.comparisons.example]

    def pair(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Split `values` [rows] into the chosen and the rejected side of every comparison, each [comparisons]."""
        return self.comparisons.sides(by_example(values, self.ranks))


def batch_ranks(batch: Mapping[str, Tensor]) -> Tensor:
    """[examples, K] the ranks of a batch like `PairwiseDataCollator`'s. Without `ranks`, it holds pairs."""
    if not {"input_ids", "attention_mask"} <= batch.keys():
        raise ValueError(f"A batch needs input_ids and attention_mask, chosen rows first; this one has {list(batch)}.")
    rows = len(batch.get(BRANCH_COUNTS, batch["input_ids"]))
    if "ranks" in batch:
        return batch["ranks"]
    if rows % 2:
        raise ValueError(f"A batch of pairs has n chosen rows and then n rejected rows; this one has {rows} rows.")
    return to_device(torch.arange(2).repeat(rows // 2, 1), batch["input_ids"].device)


def by_example(values: Tensor, ranks: Tensor) -> Tensor:
    """Rearrange one value for each batch row, [rows], like `ranks` [examples, K], with -100 for absent responses."""
    return spread(values, on_host(ranks).T != ABSENT, ABSENT).T.contiguous()


def response_batch(batch: Mapping[str, Tensor], encoder_decoder: bool) -> dict[str, Tensor]:
    """A batch like `PairwiseDataCollator`'s as `input_ids`, `attention_mask`, and `labels` on what is scored."""
    ranks, input_ids, mask = map(on_host, (batch_ranks(batch), batch["input_ids"], token_mask(batch)))
    inputs = {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"]}
    if encoder_decoder:
        if "labels" not in batch:
            raise ValueError("An encoder-decoder needs each row's prompt as input_ids, and its response as labels.")
        return inputs | {"labels": batch["labels"]}

    labels, position = on_host(batch.get("labels", input_ids)), mask.cumsum(1)
    scored = mask & (position > 1)  # Nothing predicts a row's first token.
    if "completion_mask" in batch:
        scored &= on_host(batch["completion_mask"]) != 0
    elif "labels" not in batch:
        rows, example = _rows(input_ids, mask), (ranks.T != ABSENT).nonzero()[:, 1]
        groups: list[list[list[int]]] = [[] for _ in range(len(ranks))]
        for row, number in zip(rows, example.tolist(), strict=True):
            groups[number].append(row)
        starts = list(map(shared_start, groups))
        scored &= position > position.new_tensor(starts)[example, None]
    return inputs | {"labels": to_device(labels.masked_fill(~scored, IGNORE_INDEX), batch["input_ids"].device)}


def row_digests(batch: TokenBatch) -> list[int]:
    """For each example, 64 bits that depend on its tokens, labels and `token_weights`, and not on its padding."""
    mask = batch.attention_mask
    labels = _rows(batch.labels, batch.has_target if batch.encoder_decoder else mask)
    rows = [repr(row).encode() for row in zip(_rows(batch.input_ids, mask), labels, strict=True)]
    contents = rows if batch.branch_counts is None else map(b"".join, cut(rows, on_host(batch.branch_counts).tolist()))
    if batch.token_weights is not None:
        weights = _rows(batch.token_weights, batch.loss_mask)
        contents = [row + repr(each).encode() for row, each in zip(contents, weights, strict=True)]
    return [int.from_bytes(hashlib.blake2b(each, digest_size=8).digest(), signed=True) for each in contents]


def token_mask(batch: Mapping[str, Tensor]) -> Tensor:
    """[rows, width], true where `input_ids` is not padding."""
    mask = batch.get("attention_mask")
    if mask is None or mask.shape != batch["input_ids"].shape:
        return _all_true(batch["input_ids"])
    return via_host(Tensor.bool, mask)


def decoder_mask(batch: Mapping[str, Tensor]) -> Tensor:
    """[rows, length], true where an encoder-decoder's decoder has a token that anything reads."""
    if (given := batch.get("decoder_attention_mask")) is not None:
        return via_host(Tensor.bool, given)
    if (labels := batch.get("labels")) is not None:
        up_to_last_label = (on_host(labels) != IGNORE_INDEX).flip(1).cumsum(1).flip(1) > 0
        return to_device(pad(up_to_last_label[:, 1:], (1, 0), value=True), labels.device)
    ids = batch.get("decoder_input_ids")
    return token_mask(batch) if ids is None else _all_true(ids)


def labels_stand_apart(batch: Mapping[str, Tensor], compare_ids: bool) -> bool:
    """Whether a decoder's `input_ids` are prompts alone and its `labels` the answers, as some scripts evaluate."""
    input_ids, labels = batch["input_ids"], batch["labels"]
    if input_ids.shape != labels.shape:
        return True
    return compare_ids and bool(((labels != input_ids) & (labels != IGNORE_INDEX) & token_mask(batch)).any())


def join_labels(batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Append labels that stand apart to their prompts, giving a batch that can be teacher-forced."""
    answers = _rows(batch["labels"], batch["labels"] != IGNORE_INDEX)
    pairs = zip(_rows(batch["input_ids"], token_mask(batch)), answers, strict=True)
    rows = [{"input_ids": prompt + answer, "labels": [IGNORE_INDEX] * len(prompt) + answer} for prompt, answer in pairs]
    return {name: tensor.to(batch["input_ids"].device) for name, tensor in SFTDataCollator()(rows).items()}


def batch_sources(batch: Mapping[str, Tensor], encoder_decoder: bool) -> list[Source]:
    """Each row's prompt and answer, unpadded. A decoder's answer is its last run of labels, and may be empty."""
    mask, labels = token_mask(batch), batch.get("labels")
    rows = _rows(batch["input_ids"], mask)
    if labels is None:
        parts: Iterable[tuple[list[int], list[int]]] = ((row, []) for row in rows)
    elif encoder_decoder:
        parts = zip(rows, _rows(labels, labels != IGNORE_INDEX), strict=True)
    else:
        parts = map(split_at_answer, rows, _rows(labels, mask))
    return [Source(prompt_ids=ids, answer_ids=answer, prompt=None, label=None, stop=None) for ids, answer in parts]


def _rows(values: Tensor, keep: Tensor) -> list[list[int]]:
    return [
        list(compress(row, kept)) for row, kept in zip(on_host(values).tolist(), on_host(keep).tolist(), strict=True)
    ]


def _all_true(like: Tensor) -> Tensor:
    return to_device(torch.ones(like.shape, dtype=torch.bool), like.device)
