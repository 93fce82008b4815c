"""The untrained policy, without a second full model: the part of it that an adapter gives."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn

from ...checkpoints.tensor_files import under
from ...forward.hooks import patch_forward
from ...introspection import is_peft_model
from ...module_tree import named_submodules, once_per_tree, submodules_where
from ..base import BACKBONE_PREFIX
from ..peft.files import adapter_weights, set_adapter_weights
from ..peft.setup import changes_its_base, keeping_trainable
from ..precision import upcast_adapter
from ..saving import state_to_save

_COPY_NAME = "reference"


class Reference(nn.Module):
    """Makes a policy compute as it did before training, for one pass. This base class is the lack of a way to.

    Methods take `policy`, the transformers model or `PeftModel` inside a wrapper of ours, as each subclass says.
    """

    kind: str | None = None

    def __init__(self, lack: str = "") -> None:
        super().__init__()
        self.lack = lack

    def sharing(self, policy: Any) -> AbstractContextManager[Mapping[nn.Module, object] | None]:
        """Record, in a pass of the policy or of the reference, what the other would only compute again."""
        return nullcontext()

    def replaying(self, policy: Any, shared: Mapping[nn.Module, object] | None) -> AbstractContextManager[None]:
        """Have a pass on the same input take what `sharing` recorded, instead of computing it."""
        return nullcontext()

    def renewed(self, policy: Any) -> "Reference":
        """The reference that is the policy as it is now."""
        return copy_of_adapter(policy) if is_peft_model(policy) else self

    def activated(self, policy: Any) -> AbstractContextManager[None]:
        """Have the policy compute as the reference."""
        raise ValueError(f"This model has no reference: {self.lack}")

    def tensors(self, policy: Any, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The reference's own weights, out of the state of the whole model."""
        return {}

    def load(self, policy: Any, tensors: Mapping[str, Tensor], file: Path) -> None:
        """Take back what `tensors` gave."""


class AdapterOff(Reference):
    """The base under an adapter that was new."""

    kind = "adapter_off"

    @contextmanager
    def activated(self, policy: PeftModel) -> Iterator[None]:
        """Switch the adapter off."""
        check_frozen(policy, policy.active_adapter)
        with ExitStack() as stack:
            if policy.active_peft_config.is_prompt_learning:
                stack.enter_context(patch_forward(policy, policy.get_base_model()))
            elif _is_plain_lora(policy):
                stack.enter_context(_switching_layers(policy, "_disable_adapters", True))
            else:
                stack.enter_context(keeping_trainable(policy))
                stack.enter_context(policy.disable_adapter())
            for module in submodules_where(policy, _is_adapted):  # peft switches these back under LoRA only.
                if "modules_to_save" in module._modules:
                    stack.enter_context(patch_forward(module, module.get_submodule("original_module")))
            yield


class AdapterCopy(Reference):
    """A frozen copy of an adapter that was already trained, or that holds a part of the base."""

    kind = "adapter_copy"

    def __init__(self, policy: PeftModel) -> None:
        super().__init__()
        config, active = copy.deepcopy(policy.active_peft_config), policy.active_adapter
        if hasattr(config, "init_lora_weights"):
            config.init_lora_weights = True  # Some starts would change the base again.
        self.adapter_name = _COPY_NAME
        while self.adapter_name in policy.peft_config:
            self.adapter_name += "_"
        with keeping_trainable(policy), torch.random.fork_rng(devices=[]):
            policy.add_adapter(self.adapter_name, config)
            upcast_adapter(policy)
            policy.set_adapter(active)
        self.config = policy.peft_config[self.adapter_name]
        self.renewed(policy)

    def renewed(self, policy: PeftModel) -> Reference:
        """Give the copy the adapter's weights."""
        self.load(policy, adapter_weights(policy, policy.active_adapter, state_to_save(policy)), Path("The adapter"))
        return self

    @contextmanager
    def activated(self, policy: PeftModel) -> Iterator[None]:
        """Switch to the copy."""
        if policy.peft_config.get(self.adapter_name) is not self.config:
            raise ValueError(
                "The reference is gone: its adapter was deleted, probably because the model was passed to another "
                "trainer. Use that trainer, or create a new one."
            )
        check_frozen(policy, active := policy.active_adapter)
        if _is_plain_lora(policy):
            with _switching_layers(policy, "_active_adapter", [self.adapter_name]):
                yield
            return
        with keeping_trainable(policy):
            try:
                policy.set_adapter(self.adapter_name)
                yield
            finally:
                policy.set_adapter(active)

    def tensors(self, policy: PeftModel, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return adapter_weights(policy, self.adapter_name, under(BACKBONE_PREFIX, state))

    def load(self, policy: PeftModel, tensors: Mapping[str, Tensor], file: Path) -> None:
        set_adapter_weights(policy, self.adapter_name, tensors, file)


def under_new_adapter(policy: PeftModel) -> Reference:
    """The reference of a policy whose adapter has just been added."""
    config = policy.active_peft_config
    if config.is_adaption_prompt:
        return Reference("peft holds one adaption prompt at a time.")
    return copy_of_adapter(policy) if changes_its_base(config) or _trains_biases(config) else AdapterOff()


def copy_of_adapter(policy: PeftModel) -> Reference:
    """An `AdapterCopy`. If peft cannot make one, only a caller who wants the reference needs to hear of it."""
    if _trains_biases(policy.active_peft_config):
        return Reference(
            "its adapter trains the base model's biases too, so the reference would change during training."
        )
    try:
        return AdapterCopy(policy)
    except ValueError as error:
        return Reference(f"peft cannot hold a frozen copy of its adapter ({error})")


def check_frozen(policy: nn.Module, *may_train: str) -> None:
    """Raise if a parameter trains that the reference uses too. The names of the others hold one of `may_train`."""
    if shared := [name for name, (held, key) in _weights_outside(policy, may_train).items() if held[key].requires_grad]:
        raise ValueError(
            f"This model has no reference: {shared[:3]} are trainable, so the reference would change during training. "
            "Freeze them, or give the trainer a ref_model."
        )


def _trains_biases(config: PeftConfig) -> bool:
    return getattr(config, "bias", "none") != "none"


@once_per_tree
def _weights_outside(policy: nn.Module, parts: tuple[str, ...]) -> dict[str, tuple[Mapping[str, Any], str]]:
    """By their names, where those parameters are held that are no part of these."""
    modules, names = {"": policy, **named_submodules(policy)}, dict(policy.named_parameters())
    outside = (name for name in names if not any(f".{part}." in f".{name}." for part in parts))
    return {name: (modules[name.rpartition(".")[0]]._parameters, name.rpartition(".")[2]) for name in outside}


def _is_adapted(module: nn.Module) -> bool:
    return isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)


def _is_plain_lora(policy: PeftModel) -> bool:
    """Whether each layer's own switches decide all that it computes."""
    config, layers = policy.active_peft_config, submodules_where(policy, _is_adapted)
    is_merged = any(vars(layer).get("merged_adapters") for layer in layers)
    return config.peft_type == "LORA" and not getattr(config, "alora_invocation_tokens", None) and not is_merged


@contextmanager
def _switching_layers(policy: PeftModel, switch: str, value: object) -> Iterator[None]:
    """peft's own methods walk the model a dozen times, mostly to set which weights train."""
    earlier = [(vars(layer), getattr(layer, switch)) for layer in submodules_where(policy, _is_adapted)]
    try:
        for attributes, _ in earlier:
            attributes[switch] = value
        yield
    finally:
        for attributes, setting in earlier:
            attributes[switch] = setting
