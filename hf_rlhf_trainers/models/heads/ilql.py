"""Language models whose generation is steered by learnt Q values."""

import copy
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from ...checkpoints.folder import SavedFolder
from ...checkpoints.formats import ILQL_HEADS, StoredHead, find_ilql_heads
from ...checkpoints.names import HEAD_NAME
from ...distributed.sharding import gathered
from ...forward.hooks import last_hidden_state
from ...introspection import final_width, vocabulary_size
from ...wrapper import InnerModel
from ..options import Tuning
from .language import LanguageModelWithHead, extended_output
from .value import Fp32Linear, load_layers, new_layers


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


class PolicyWithILQLHeads(LanguageModelWithHead):
    """What the causal and the encoder-decoder class share, which is all but the kind of language model.

    Attributes:
        ilql_heads: The `ILQLHeads`.
        beta: How far `generate` follows the advantages, unless it is told. It is saved with the model.
    """

    ilql_heads: ILQLHeads

    def __init__(self, pretrained_model: InnerModel, heads: ILQLHeads) -> None:
        super().__init__(pretrained_model, heads, ILQL_HEADS)
        self.beta = 1.0

    @classmethod
    def from_pretrained(
        cls, source: str | os.PathLike[str] | nn.Module, *, two_qs: bool | None = None, **options: Any
    ) -> Self:
        """Load a language model with its saved ILQL heads, or give it new ones if it has none.

        Args:
            source: A Hub name or a folder, saved by this package or by trlx. A loaded model is used without being
                copied.
            two_qs: Whether there are two Q heads or one. By default, as many as were saved, or else two.
            **options: Loading options such as `dtype` and `load_in_4bit`, and adapter options such as `peft_config`.
                Any others are passed to transformers.
        """
        tuning, count = Tuning.take(options), 1 if two_qs is False else 2
        policy, saved, _ = cls._open_language_model(source, options)
        if (stored := find_ilql_heads(saved) if saved else None) is not None:
            saved_count = 2 if "q_heads.1.0.weight" in stored.tensors else 1
            if two_qs is not None and count != saved_count:
                raise ValueError(f"two_qs is {two_qs}, but {stored.file} holds {saved_count} Q heads.")
            count = saved_count
        model = cls(policy, ILQLHeads(final_width(policy.config), vocabulary_size(policy), count))
        if saved is None or stored is None:
            model._mark_head_as_new()
        else:
            load_layers(model.head, stored)
            model.take_settings(saved)
        model._tune(tuning)
        return model

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        action_positions: Tensor | None = None,
        within: Callable[[], object] | None = None,
        **inputs: Any,
    ) -> Any:
        """Run the language model once, and the heads at the positions where an action is chosen.

        Args:
            input_ids: [rows, width] token ids.
            attention_mask: [rows, width], and 0 at padding.
            labels: If given, the output has the language model's own `loss`.
            action_positions: [rows, length], true at the n tokens that are followed by an action. The length is that of
                the decoder's input. Without it, the heads do not run.
            within: For trainers: a function to call in place of the forward pass, so that DDP, DeepSpeed and FSDP see
                its several passes as one.
            **inputs: The language model's other inputs.

        Returns:
            The language model's output, whose `logits` are not steered. It also has `value` [n], `qs` [Q heads, n,
                vocabulary] and `target_q` [n, vocabulary], which is the minimum over the target heads. These are in
                fp32, with the positions of the first row first.
        """
        if within is not None:
            return within()
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "labels": labels, **inputs}
        inputs = {name: value for name, value in inputs.items() if value is not None} | {"return_dict": True}
        with last_hidden_state(self.transformers_model) as read_states:
            output = self.pretrained_model(**inputs)
        fields = {**output, "logits": self._without_prompt(output.logits, inputs)}
        if action_positions is not None:
            states = self._without_prompt(read_states(), inputs)
            states, heads = states[action_positions.to(states.device).bool()], self.ilql_heads
            fields["value"], fields["target_q"] = heads.value(states), heads.target_q(states)
            fields["qs"] = torch.stack([head(states) for head in heads.q_heads])
        return extended_output(type(output), ("qs", "target_q", "value"), fields)

    def generate(self, inputs: Tensor | None = None, *args: Any, beta: float | None = None, **options: Any) -> Any:
        """Generate as the language model does, with `beta` x (Q - V) added to each step's logits."""
        beta = self.beta if beta is None else beta
        if any(options.get(name) is not None for name in ("assistant_model", "prompt_lookup_num_tokens")):
            raise ValueError("Assisted generation does not work with ILQL heads, which steer only one token at a time.")

        def shift(_model: nn.Module, _inputs: object, output: Any) -> None:
            states = read_states()[:, -1]
            advantages = self.ilql_heads.target_q(states) - self.ilql_heads.value(states)[:, None]
            output["logits"] = output.logits[:, -1:].float() + beta * advantages[:, None].to(output.logits.device)

        model = self.transformers_model
        with last_hidden_state(model) as read_states, model.register_forward_hook(shift):
            return super().generate(inputs, *args, **options)

    def check_gives_values(self) -> None:
        """Raise, since these heads give no score."""
        raise ValueError(
            "A model with ILQL heads cannot be used as a reward model directly. To use its value head, save it and "
            "pass its folder."
        )

    def _stored_head(self, saved: SavedFolder) -> StoredHead:
        if (stored := find_ilql_heads(saved)) is None:
            raise ValueError(f"{Path(saved.name, HEAD_NAME)} is missing, or holds no ILQL heads.")
        return stored

    def take_settings(self, saved: SavedFolder) -> None:
        super().take_settings(saved)
        if (settings := saved.metadata.head) is not None and settings.beta is not None:
            self.beta = settings.beta

    def _write_other_parts(self, folder: Path, state: Mapping[str, Tensor], only_trainable: bool) -> dict[str, Any]:
        return {"beta": self.beta}


class AutoModelForCausalLMWithILQLHeads(PolicyWithILQLHeads):
    """A decoder-only language model with a V head and Q heads. Make one with `from_pretrained` or `from_config`."""

    _is_encoder_decoder = False


class AutoModelForSeq2SeqLMWithILQLHeads(PolicyWithILQLHeads):
    """An encoder-decoder with a V head and Q heads. Make one with `from_pretrained` or `from_config`."""

    _is_encoder_decoder = True


ILQL_CLASSES = (AutoModelForCausalLMWithILQLHeads, AutoModelForSeq2SeqLMWithILQLHeads)
