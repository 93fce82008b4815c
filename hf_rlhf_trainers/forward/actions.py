"""What a language model makes of the tokens that it chose, or is to learn: its *actions*."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ..data.batches import real_tokens
from ..distributed.collectives import all_reduce_max
from ..distributed.sharding import has_shards
from ..introspection import (
    decoder_start,
    forward_parameters,
    is_encoder_decoder,
    unwrap_head,
    unwrap_peft,
    virtual_tokens,
)
from ..kernels.cross_entropy import IGNORE_INDEX
from ..kernels.log_probs import chunked_log_probs
from ..packing.padding import padding_last
from .hooks import last_hidden_state, patch_forward
from .language import LanguageRunner
from .patching import packed_attention, repeat_in_backward


class TokenOutputs(NamedTuple):
    """A batch's n actions, row after row.

    Attributes:
        mask: [rows, the most actions] where they lie when each row's start at its first column.
        tokens: [n].
        log_probs: [n] in fp32.
        entropy: [n] of the distributions that they were chosen from, in fp32.
        states: [n, width] the final states in which they were chosen.
    """

    mask: Tensor
    tokens: Tensor
    log_probs: Tensor
    entropy: Tensor
    states: Tensor

    def by_row(self, values: Tensor) -> Tensor:
        """`values` [..., n] as [..., rows, the most actions], with 0 at padding."""
        return by_row(values, self.mask)


class ActionRunner(LanguageRunner):
    """Runs the language model inside a wrapper of ours. Call it inside the `within` of the model that is trained."""

    def actions(
        self, batch: Mapping[str, Tensor], fast: bool, temperature: float = 1.0, entropy_gradient: bool = False
    ) -> TokenOutputs:
        """Run a batch of `input_ids`, `attention_mask` and `labels`, which are -100 where there is no action.

        A decoder's labels are in the places of its input. An encoder-decoder's are the decoder's whole output.
        """
        labels = (
            batch["labels"]
            if is_encoder_decoder(self.model)
            else pad(batch["labels"][:, 1:], (0, 1), value=IGNORE_INDEX)
        )
        acts = labels != IGNORE_INDEX  # At the token before each action.
        settings = {"tokens": labels[acts], "temperature": temperature, "entropy_gradient": entropy_gradient}
        scores, states = (self._packed_actions if fast else self._padded_actions)(batch, acts, settings)
        log_probs, entropy = scores.to(acts.device)
        return TokenOutputs(action_mask(acts), labels[acts], log_probs, entropy, states)

    def _packed_actions(
        self, batch: Mapping[str, Tensor], acts: Tensor, settings: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        model, head, packed = unwrap_head(self.model), self.head, self._layout(batch["input_ids"], real_tokens(batch))
        assert head is not None
        project, places, results = head.forward, packed.token_index[acts], []
        sized_for = all_reduce_max(len(places), acts.device) if self.in_lockstep and has_shards(head) else 0

        def score(hidden: Tensor) -> Tensor:
            chosen = hidden.squeeze(0).index_select(0, places.to(hidden.device))
            return chunked_log_probs(
                chosen, lambda each: self._finish_logits(project(each)), **settings, sized_for=sized_for
            )

        def take_scores(_head: nn.Module, _inputs: Any, scores: Tensor) -> Tensor:
            results.append(scores)  # As the head's output, since that is where ZeRO and FSDP hook backward.
            return scores.new_zeros(1, packed.input_ids.shape[1], 1)

        with (
            packed_attention(model),
            patch_forward(head, score),
            head.register_forward_hook(take_scores),
            last_hidden_state(unwrap_peft(model)) as read_states,
        ):
            model(**self._inputs_for(packed))
        states = read_states().squeeze(0)
        states = states.index_select(0, places.to(states.device))
        repeat_in_backward(model, [results[0], states])
        return results[0], states

    def _padded_actions(
        self, batch: Mapping[str, Tensor], acts: Tensor, settings: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        model, real = unwrap_head(self.model), real_tokens(batch)
        inputs: dict[str, Any] = {"input_ids": batch["input_ids"].masked_fill(~real, 0), "attention_mask": real.long()}
        inputs = {name: padding_last(value, real) for name, value in inputs.items()}  # Positions then start at 0.
        if is_encoder_decoder(model):
            inputs["decoder_input_ids"] = decoder_input(model, batch["labels"])[:, :-1]
        else:
            acts = padding_last(acts, real)
        if "use_cache" in forward_parameters(model) and not virtual_tokens(model):
            inputs["use_cache"] = False
        with last_hidden_state(unwrap_peft(model)) as read_states:
            logits = model(**inputs, return_dict=True).logits
        # Prompt tuning puts its own tokens in front.
        logits, states = (each[:, -acts.shape[1] :][acts.to(each.device)] for each in (logits, read_states()))
        return chunked_log_probs(logits, torch.clone, **settings), states


def action_mask(acts: Tensor) -> Tensor:
    """`TokenOutputs.mask` for rows that have an action wherever `acts` [rows, width] is true."""
    counts = acts.sum(1, keepdim=True)
    return torch.arange(int(counts.max()), device=acts.device) < counts


def by_row(values: Tensor, mask: Tensor) -> Tensor:
    """The actions' `values` [..., n] in the places of their `mask` [rows, the most actions], and 0 elsewhere."""
    return values.new_zeros(*values.shape[:-1], *mask.shape).masked_scatter(mask.to(values.device), values)


def decoder_input(model: Any, labels: Tensor) -> Tensor:
    """[rows, 1 + length] an encoder-decoder's start token, and then its `labels`, with 0 at padding."""
    return pad(labels.clamp(min=0), (1, 0), value=decoder_start(model))
