"""Language models with a value head."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal, Self, cast

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutput

from ...checkpoints.folder import SavedFolder
from ...checkpoints.formats import VALUE_HEAD, find_head
from ...checkpoints.names import REFERENCE_NAME
from ...checkpoints.tensor_files import read_tensors, tensor_shapes, under, write_tensors
from ...forward.hooks import last_hidden_state
from ...forward.modes import in_eval_mode
from ...introspection import final_width, is_encoder_decoder, is_peft_model, virtual_tokens
from ...wrapper import InnerModel
from ..options import AdapterConfig, Tuning
from ..quantization import is_quantized
from ..reference.adapters import AdapterCopy, AdapterOff, Reference, copy_of_adapter, under_new_adapter
from ..reference.hydra import Hydra, trlx_layer_count
from .language import LanguageModelWithHead, extended_output
from .value import ValueHead, stored_layers

logger = logging.getLogger(__name__)

_NO_REFERENCE = (
    "all of its weights train. Load it with peft_config or num_layers_unfrozen, or keep a frozen copy of the whole "
    "model."
)


class PolicyWithValueHead(LanguageModelWithHead):
    """What the causal and the encoder-decoder class share, which is all but the kind of language model.

    Attributes:
        v_head: The `ValueHead`.
        reference: What `forward_hydra` runs.
    """

    def __init__(self, pretrained_model: InnerModel, v_head: ValueHead) -> None:
        super().__init__(pretrained_model, v_head, VALUE_HEAD)
        self.reference = Reference(_NO_REFERENCE)
        self._reference_is_in_base = False
        self._may_have_trained = False  # Since it got its reference.

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str] | nn.Module,
        *,
        num_layers_unfrozen: int | None = None,
        value_head_type: str | None = None,
        summary_dropout_prob: float | None = None,
        new_reference: bool = False,
        **options: Any,
    ) -> Self:
        """Load a language model with its saved value head and reference, or give it a new head if it has none.

        Args:
            source: A Hub name or a folder, saved by this package or another library. A loaded model is used without
                being copied.
            num_layers_unfrozen: Train only this many top layers, and keep a frozen copy of them as the reference.
            value_head_type: `linear`, the default for a new head, or `mlp`.
            summary_dropout_prob: The dropout in front of the head. By default, the saved value, or else none.
            new_reference: Use the saved model itself as the reference, instead of the reference that was saved with it.
            **options: Loading options such as `dtype` and `load_in_4bit`, and adapter options such as `peft_config`.
                Any others are passed to transformers.
        """
        tuning = Tuning.take(options)
        count = None if num_layers_unfrozen == -1 else num_layers_unfrozen  # trlx's word for all of them.
        policy, saved, overwritten = cls._open_language_model(source, options)
        model = cls._with_head(policy, saved, value_head_type, summary_dropout_prob)
        if new_reference or not saved or not find_head(saved) or not model._open_reference(saved, count, overwritten):
            model._start_reference(count)
            model._reference_is_in_base = saved is not None and count is not None and not overwritten
        model._tune(tuning)
        return model

    @property
    def head_layers(self) -> nn.Module:
        """The head without its dropout."""
        return self.v_head.summary

    @property
    def num_layers_unfrozen(self) -> int | None:
        """How many top layers train, or None if that is not how the model is frozen."""
        return self.reference.count if isinstance(self.reference, Hydra) else None

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        with_reference: bool | Literal["only"] = False,
        values_only: bool = False,
        within: Callable[[], object] | None = None,
        return_dict: bool | None = None,
        **inputs: Any,
    ) -> Any:
        """Run the language model once, and the value head on its last hidden state.

        Args:
            input_ids: [rows, width] token ids.
            attention_mask: [rows, width], and 0 at padding.
            labels: If given, the output has the language model's own `loss`.
            with_reference: Also return `reference_logits`. Frozen layers that both models share run once. `"only"` does
                the same as `forward_hydra`.
            values_only: Return only `{"value": [rows, width]}`, without computing logits.
            within: For trainers: a function to call in place of the forward pass, so that DDP, DeepSpeed and FSDP see
                its several passes as one.
            return_dict: If False, return a tuple whose last entry is the values.
            **inputs: The language model's other inputs.

        Returns:
            The language model's output, with `logits` [rows, length, vocabulary], and also `value` [rows, length] in
                fp32. The length is that of the decoder's input, without the virtual tokens of prompt tuning.
                `logits_to_keep` shortens only the logits.
        """
        self._may_have_trained |= torch.is_grad_enabled()
        if within is not None:
            return within()
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "labels": labels, **inputs}
        inputs = {name: value for name, value in inputs.items() if value is not None} | {"return_dict": True}
        if with_reference == "only":
            return CausalLMOutput(logits=self._reference_logits(inputs))
        if self.training and isinstance(self.reference, Hydra):
            inputs.setdefault("use_cache", False)  # A stack in evaluation mode keeps it on under checkpointing.
        model = self.transformers_model
        sharing = self.reference.sharing(self.pretrained_model) if with_reference else nullcontext()
        skipping = model.get_output_embeddings().register_forward_pre_hook(_no_tokens) if values_only else nullcontext()
        with sharing as shared, skipping, last_hidden_state(model) as read_states:
            output = self.pretrained_model(**inputs)
        value = self.head(self._without_prompt(read_states(), inputs)).squeeze(-1)
        if values_only:
            return {"value": value}

        fields = {**output, "logits": self._without_prompt(output.logits, inputs), "value": value}
        if with_reference:
            fields["reference_logits"] = self._reference_logits(inputs, shared)
        output = extended_output(type(output), ("reference_logits", "value"), fields)
        return output.to_tuple() if return_dict is False else output

    def forward_hydra(
        self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, **inputs: Any
    ) -> CausalLMOutput:
        """Return the reference model's `logits` [rows, length, vocabulary], computed without dropout or gradients."""
        return self(input_ids, attention_mask, with_reference="only", **inputs)

    def train(self, mode: bool = True) -> Self:
        """As for any module, except that a frozen trunk has no dropout, since the reference shares its output."""
        super().train(mode)
        if isinstance(hydra := self._modules.get("reference"), Hydra):
            hydra.eval()
            self.pretrained_model.eval()
            hydra.top_layers(self.transformers_model).train(mode)
            self.pretrained_model.disable_input_require_grads()  # Checkpointing would have the trunk keep its graph.
        return self

    def add_peft_adapter(
        self, peft_config: AdapterConfig, new_token_ids: Sequence[int] = (), adapts_towers: bool = False
    ) -> None:
        if isinstance(self.reference, Hydra):
            raise ValueError("A model trains either its top layers (num_layers_unfrozen) or an adapter, not both.")
        super().add_peft_adapter(peft_config, new_token_ids, adapts_towers)
        self.reference, self._may_have_trained = under_new_adapter(cast(PeftModel, self.pretrained_model)), False
        self.train(self.training)

    def renew_reference(self) -> None:
        """Take the model as it is now for the reference."""
        if self._may_have_trained:
            self.reference = self.reference.renewed(self.pretrained_model)
            self._reference_is_in_base = self._may_have_trained = False
            self.train(self.training)

    def restore(self, saved: SavedFolder) -> None:
        super().restore(saved)
        self._load_reference(saved)

    @classmethod
    def _with_head(
        cls, policy: InnerModel, saved: SavedFolder | None, head_type: str | None, dropout: float | None
    ) -> Self:
        """`policy` with its saved head or a new one, and without a reference."""
        settings, stored = (saved.metadata.head, find_head(saved)) if saved else (None, None)
        dropout = settings.dropout if dropout is None and settings is not None else dropout
        head = ValueHead(policy.config, value_head_type=head_type or "linear", summary_dropout_prob=dropout)
        if stored is not None:
            layers = stored_layers(stored, final_width(policy.config))
            if head_type is not None and type(layers) is not type(head.summary):
                raise ValueError(f"value_head_type is {head_type!r}, but {stored.file} holds the other type of head.")
            head.summary = layers
        model = cls(policy, head)
        if saved is None or stored is None:
            model._mark_head_as_new()
            return model
        model.take_settings(saved)
        if any(name.startswith("ilql_heads.") for name in tensor_shapes(stored.file)):
            logger.warning(f"{saved} has ILQL heads. Its V head is now the value head, and its Q heads are left out.")
        return model

    def _start_reference(self, count: int | None) -> None:
        """Take the model as it is now for the reference."""
        if count is not None and is_peft_model(self):
            raise ValueError("A model trains either its top layers (num_layers_unfrozen) or an adapter, not both.")
        if count and is_quantized(self):
            raise ValueError("Quantised layers cannot be trained, so use peft_config instead of num_layers_unfrozen.")
        if count is not None:
            self.reference = Hydra(self.transformers_model, count)
        elif is_peft_model(self.pretrained_model):
            self.reference = copy_of_adapter(self.pretrained_model)
        self.train(self.training)

    def _open_reference(self, saved: SavedFolder, count: int | None, overwritten: Mapping[str, Tensor]) -> bool:
        """Bring back the reference that was saved, and say whether there was one."""
        settings, policy = saved.metadata.head, self.transformers_model
        trlx = under("frozen_head.", saved.read(lambda name: name.startswith("frozen_head.")))
        saved_count = trlx_layer_count(trlx) if trlx else getattr(settings, "num_layers_unfrozen", None)
        if saved_count is not None and not is_peft_model(self):
            if count not in (None, saved_count):
                raise ValueError(
                    f"{saved} was saved with a reference of {saved_count} layers, but num_layers_unfrozen is {count}. "
                    "Use the saved number, or pass new_reference=True to make the saved model the new reference."
                )
            self._start_reference(saved_count)
            assert isinstance(self.reference, Hydra)
            if trlx:
                self.reference.load(policy, self.reference.from_trlx(policy, trlx), saved.place("frozen_head"))
            elif settings is not None and not settings.reference_is_saved:
                self.reference.load(policy, self.reference.of_top(overwritten), Path(str(saved.metadata.base_model)))
        elif count is not None or not is_peft_model(self):
            return False
        elif settings is None or settings.reference == AdapterOff.kind:  # Other libraries switch the adapter off.
            self.reference = AdapterOff()
        else:
            self._start_reference(None)
        self._load_reference(saved)
        return True

    def _load_reference(self, saved: SavedFolder) -> None:
        self._may_have_trained = True
        if (settings := saved.metadata.head) is None:
            return
        if settings.reference == AdapterOff.kind and isinstance(self.reference, AdapterCopy):
            self.reference = AdapterOff()  # The run goes on from its own adapter, which was taken for a new start.
        if settings.reference_is_saved and settings.reference == self.reference.kind:
            file = saved.required(REFERENCE_NAME)
            self.reference.load(self.pretrained_model, read_tensors(file), file)
        elif None not in (settings.reference, self.reference.kind) and settings.reference != self.reference.kind:
            raise ValueError(
                f"{saved} was saved with a reference of the kind {settings.reference!r}, but this model has "
                f"{self.reference.kind!r}. Build the model with the same peft_config or num_layers_unfrozen as that "
                "run."
            )

    def _write_other_parts(self, folder: Path, state: Mapping[str, Tensor], only_trainable: bool) -> dict[str, Any]:
        is_in_base = only_trainable and self._reference_is_in_base
        if tensors := {} if is_in_base else self.reference.tensors(self.pretrained_model, state):
            write_tensors(folder / REFERENCE_NAME, tensors)
        return {
            "dropout": self.v_head.summary_dropout_prob,
            "reference": self.reference.kind,
            "reference_is_saved": bool(tensors),
            "num_layers_unfrozen": self.num_layers_unfrozen,
        }

    def _reference_logits(self, inputs: Mapping[str, Any], shared: Mapping[nn.Module, object] | None = None) -> Tensor:
        if inputs.keys() & {"past_key_values", "cache"}:
            raise ValueError(
                "The reference cannot use the policy's cache. Pass whole sequences, without past_key_values."
            )
        # An encoder-decoder makes its decoder's input from the labels.
        unwanted = {"output_attentions", "output_hidden_states", *(() if is_encoder_decoder(self) else ["labels"])}
        inputs = {name: value for name, value in inputs.items() if name not in unwanted}
        inputs |= {} if virtual_tokens(self) else {"use_cache": False}
        policy, reference = self.pretrained_model, self.reference
        with in_eval_mode(self), torch.no_grad(), reference.activated(policy), reference.replaying(policy, shared):
            return self._without_prompt(policy(**inputs).logits, inputs)


class AutoModelForCausalLMWithValueHead(PolicyWithValueHead):
    """A causal language model with a value head, which can also give the logits of its reference model.

    The reference is the model as it was before training. It is available if only an adapter or the top layers train.
    Create the model with `from_pretrained` or `from_config`.
    """

    _is_encoder_decoder = False


class AutoModelForSeq2SeqLMWithValueHead(PolicyWithValueHead):
    """An encoder-decoder with a value head on its decoder, which can also give the logits of its reference model.

    It has the same methods as `AutoModelForCausalLMWithValueHead`.
    """

    _is_encoder_decoder = True


def _no_tokens(_projection: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return inputs[0][..., :0, :]
