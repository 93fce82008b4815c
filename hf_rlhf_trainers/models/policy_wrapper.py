"""A language model that trains beside its reference, and needs no head."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from peft import PeftModel
from torch import Tensor, nn

from ..introspection import is_language_model, is_peft_model
from ..wrapper import InnerModel
from .base import SavableWrapper
from .reference.adapters import AdapterCopy, AdapterOff, Reference, under_new_adapter
from .saving import state_to_save

_IS_COPY = "_is_bare_policy_reference"  # On an adapter's config, since the script may pass on the model without us.
_Module = TypeVar("_Module", bound=nn.Module)


class PolicyWrapper(SavableWrapper):
    """It runs, generates and saves as `pretrained_model` does, and takes `within` as a `LanguageModelWithHead` does.

    Attributes:
        reference: What an adapter offers for one.
        companions: The auxiliary models that a trainer runs beside this one.
    """

    def __init__(self, pretrained_model: InnerModel) -> None:
        if not is_language_model(pretrained_model):
            raise ValueError(f"Expected a language model, not {type(pretrained_model).__name__}.")
        if getattr(pretrained_model, "_hf_peft_config_loaded", False):
            raise ValueError(
                "This model's adapter was loaded by transformers and not by peft, which is not supported. Pass the "
                "adapter's folder or a PeftModel."
            )
        super().__init__(pretrained_model)
        self.reference, self.companions = Reference(), nn.ModuleDict()
        self.training = pretrained_model.training

    def forward(self, *args: Any, within: Callable[[], object] | None = None, **inputs: Any) -> Any:
        """The language model's own output, or `within()`."""
        return self.pretrained_model(*args, **inputs) if within is None else within()

    def num_parameters(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        """The language model's, without the auxiliary models."""
        return self.pretrained_model.num_parameters(only_trainable, exclude_embeddings)

    def _adapter_added(self) -> None:
        self._take_reference(under_new_adapter(cast(PeftModel, self.pretrained_model)))

    def renew_reference(self) -> None:
        """Take the adapter as it is now for the reference."""
        self._take_reference(self.reference.renewed(self.pretrained_model))

    def reference_state(self) -> dict[str, Tensor]:
        """The reference's own weights: none, if it is the base. If they are sharded, every process must ask."""
        has_weights = not isinstance(self.reference, AdapterOff)
        return self.reference.tensors(self.pretrained_model, state_to_save(self)) if has_weights else {}

    def load_reference(self, tensors: dict[str, Tensor], file: Path) -> None:
        """Take back what `reference_state` gave, whichever kind of reference the model has now."""
        self._take_reference(self.reference.renewed(self.pretrained_model) if tensors else AdapterOff())
        self.reference.load(self.pretrained_model, tensors, file)

    def _take_reference(self, reference: Reference) -> None:
        self.reference = reference
        if isinstance(reference, AdapterCopy):
            setattr(reference.config, _IS_COPY, True)


def unwrap_policy(model: _Module) -> _Module | InnerModel:
    """The model without a `PolicyWrapper` around it, and without the copy of its adapter that one has left in it."""
    inner = model.pretrained_model if isinstance(model, PolicyWrapper) else model
    if is_peft_model(inner):
        for name in [name for name, config in inner.peft_config.items() if hasattr(config, _IS_COPY)]:
            inner.delete_adapter(name)
    return inner
