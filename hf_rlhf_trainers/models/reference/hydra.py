"""The untrained policy as a frozen copy of its top layers, over the trunk that both share.

There is no forward code for any architecture here. The reference is a second pass through the model's own `forward`,
in which the top layers are patched with the copies and the trunk's layers hand back what they gave in the first.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.integrations import is_fsdp_enabled

from ...checkpoints.tensor_files import check_complete, under
from ...distributed.collectives import everywhere
from ...distributed.sharding import copy_of, full_state_dict, load_state, meta_state_dict
from ...forward.hooks import patch_forward, recording
from ...forward.modes import evaluating
from ...introspection import is_encoder_decoder, sample_batch, text_config
from ..towers import in_towers
from .adapters import Reference, check_frozen

logger = logging.getLogger(__name__)

_FINAL_NORMS = ("norm", "ln_f", "final_layer_norm")
_DEPTH_NAMES = ("num_hidden_layers", "num_decoder_layers", "decoder_layers")


class Hydra(Reference):
    """Freezes all of `policy` but its top `count` layers, and keeps a frozen copy of those.

    The embeddings, the final norm and the vocabulary projection stay frozen too. That keeps a tie between them, and
    spares a copy that can be larger than the layers.
    """

    kind = "layers"

    def __init__(self, policy: PreTrainedModel, count: int) -> None:
        super().__init__()
        self.layers_name, layers = _decoder_layers(policy)
        if not 0 <= count <= len(layers):
            raise ValueError(
                f"num_layers_unfrozen must be between 0 and the model's {len(layers)} layers; got {count}."
            )
        self.count, self.depth = count, len(layers) - count
        self.names: list[str] = []
        self.copies = nn.ModuleList()
        self._replay_is_exact: bool | None = None

        top = layers[self.depth :]
        own = {id(parameter) for parameter in top.parameters()}
        below = (each for name, each in policy.named_parameters(remove_duplicate=False) if not self._is_in_top(name))
        if any(id(parameter) in own for parameter in below):
            raise ValueError("num_layers_unfrozen cannot be used: the model's top layers share weights with the rest.")
        policy.requires_grad_(False)
        top.requires_grad_(True)
        for index in range(self.depth, len(layers)):
            self._copy(policy, f"{self.layers_name}.{index}")
        if count:
            decoder = policy.get_decoder() if is_encoder_decoder(policy) else policy
            trunk_end = layers[self.depth - 1] if self.depth else decoder.get_input_embeddings()
            trunk_end.register_forward_hook(_start_of_graph)

    def top_layers(self, policy: PreTrainedModel) -> nn.Module:
        """The layers that train."""
        return self._layers(policy)[self.depth :]

    def rename(self, new_name: Callable[[str], str]) -> None:
        """Follow a policy whose modules have moved."""
        self.layers_name, self.names = new_name(self.layers_name), list(map(new_name, self.names))

    def sharing(self, policy: PreTrainedModel) -> AbstractContextManager[Mapping[nn.Module, object] | None]:
        """Record the trunk's output, unless a test of this very model shows that its top layers need more than that."""
        if self._replay_is_exact is None:
            self._replay_is_exact = self._test_replay(policy)
            if not self._replay_is_exact:
                logger.warning(
                    "The reference runs the frozen lower layers again, which is slower, because this model's top "
                    "layers need more from them than the last hidden state."
                )
        return self._recording(policy) if self._replay_is_exact else nullcontext()

    @contextmanager
    def activated(self, policy: PreTrainedModel) -> Iterator[None]:
        """Put the copies in the place of the top layers."""
        check_frozen(policy, *self.names)
        with ExitStack() as stack:
            for name, frozen in zip(self.names, self.copies, strict=True):
                stack.enter_context(patch_forward(policy.get_submodule(name), frozen))
            yield

    @contextmanager
    def replaying(self, policy: PreTrainedModel, shared: Mapping[nn.Module, object] | None) -> Iterator[None]:
        """Put what was `shared` in the place of the trunk."""
        trunk = self._layers(policy)[: self.depth]
        with ExitStack() as stack:
            for module, output in (shared or {}).items():
                # Only the last layer's output matters, so it will do for all of them.
                for replayed in trunk if module in trunk else [module]:
                    stack.enter_context(patch_forward(replayed, _returning(output)))
            yield

    def renewed(self, policy: PreTrainedModel) -> Reference:
        """Give the copies the weights of the top layers."""
        for name, frozen in zip(self.names, self.copies, strict=True):
            load_state(frozen, full_state_dict(policy.get_submodule(name)))
        return self

    def tensors(self, policy: PreTrainedModel, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The copies' weights, under the names of what they are copies of."""
        copies = ((name, under(f"reference.copies.{index}.", state)) for index, name in enumerate(self.names))
        return {f"{name}.{key}": tensor for name, weights in copies for key, tensor in weights.items()}

    def load(self, policy: PreTrainedModel, tensors: Mapping[str, Tensor], file: Path) -> None:
        """Take back what `tensors` gave. A reference from trlx has its own final norm and projection too."""
        modules = dict(policy.named_modules())
        for name in sorted({key.rpartition(".")[0] for key in tensors if not self._is_in_top(key)} - {*self.names}):
            if name not in modules:
                raise ValueError(f"{file} holds {name}, which the model does not have.")
            self._copy(policy, name)
        check_complete(file, tensors, self.tensors(policy, meta_state_dict(self, prefix="reference.")))
        for name, frozen in zip(self.names, self.copies, strict=True):
            load_state(frozen, under(f"{name}.", tensors))

    def of_top(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Those of the policy's `tensors` that belong to its top layers."""
        return {name: tensor for name, tensor in tensors.items() if self._is_in_top(name)}

    def from_trlx(self, policy: PreTrainedModel, frozen_head: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """trlx's `frozen_head` in the form that `load` takes."""
        modules = dict(policy.named_modules())
        stack = self.layers_name.rpartition(".")[0]
        names = {f"decoder_blocks.{index}": f"{self.layers_name}.{self.depth + index}" for index in range(self.count)}
        names["lm_head"] = next(name for name, module in modules.items() if module is policy.get_output_embeddings())
        if norms := [name for norm in _FINAL_NORMS if (name := f"{stack}.{norm}") in modules]:
            names["final_norm"] = norms[0]
        parts = ((new, under(f"{old}.", frozen_head)) for old, new in names.items())
        return {f"{new}.{key}": tensor for new, weights in parts for key, tensor in weights.items()}

    def _layers(self, policy: PreTrainedModel) -> nn.ModuleList:
        return cast(nn.ModuleList, policy.get_submodule(self.layers_name))

    def _is_in_top(self, name: str) -> bool:
        index = name.removeprefix(f"{self.layers_name}.").partition(".")[0]
        return name.startswith(f"{self.layers_name}.") and int(index) >= self.depth

    def _copy(self, policy: PreTrainedModel, name: str) -> None:
        module = policy.get_submodule(name)
        # Under FSDP's frugal loading, only the first process has weights yet.
        if any(parameter.is_meta for parameter in module.parameters()) and not is_fsdp_enabled():
            raise ValueError(
                f"num_layers_unfrozen cannot copy {name}, because its weights are offloaded. Load the model without "
                "offloading."
            )
        # The copy follows its original's config, in which the attention implementation is set.
        configs = (vars(part).get("config") for part in module.modules())
        shared = {id(config): config for config in configs if isinstance(config, PreTrainedConfig)}
        frozen = copy_of(module, shared).requires_grad_(False).eval()
        frozen._forward_hooks.clear()  # It runs inside its original's call, whose hooks have seen the same.
        frozen.zero_grad()
        self.names.append(name)
        self.copies.append(frozen)

    def _recording(self, policy: PreTrainedModel) -> AbstractContextManager[Mapping[nn.Module, object] | None]:
        last_of_trunk = list(self._layers(policy)[: self.depth])[-1:]
        return recording(last_of_trunk + ([policy.get_encoder()] if is_encoder_decoder(policy) else []))

    def _test_replay(self, policy: PreTrainedModel) -> bool:
        input_ids, mask = sample_batch(policy, next(policy.parameters()).device)
        inputs = {"input_ids": input_ids, "attention_mask": mask, "use_cache": False, "return_dict": True}
        inputs |= {"decoder_input_ids": input_ids} if is_encoder_decoder(policy) else {}
        with evaluating(policy):
            with self._recording(policy) as shared, self.activated(policy):
                expected = policy(**inputs).logits
            try:
                with self.activated(policy), self.replaying(policy, shared):
                    replayed = policy(**inputs).logits
            except (LookupError, TypeError, AttributeError):  # Such as keys and values that a lower layer leaves.
                return False
        return everywhere(torch.allclose(replayed, expected, rtol=1e-3, atol=1e-3), policy, input_ids.device)


def trlx_layer_count(frozen_head: Mapping[str, Tensor]) -> int:
    """How many layers trlx's `frozen_head` has."""
    return len({name.partition(".")[0] for name in under("decoder_blocks.", frozen_head)})


def _decoder_layers(policy: PreTrainedModel) -> tuple[str, nn.ModuleList]:
    """The decoder's list of layers, and its name: the outermost list, by weight, outside any encoder or tower."""
    encoder = set(policy.get_encoder().modules()) if is_encoder_decoder(policy) else set()
    is_in_tower = in_towers(policy)
    modules = ((name, each) for name, each in policy.named_modules() if each not in encoder and not is_in_tower(name))
    lists = {name: each for name, each in modules if isinstance(each, nn.ModuleList)}
    depths = {getattr(text_config(policy), name, None) for name in _DEPTH_NAMES}
    if not (fitting := [name for name, each in lists.items() if len(each) in depths]):
        raise ValueError(
            f"num_layers_unfrozen cannot be used: no list of layers was found in {type(policy).__name__}. Use "
            "peft_config instead."
        )
    name = max(fitting, key=lambda name: sum(parameter.numel() for parameter in lists[name].parameters()))
    return name, lists[name]


def _returning(output: object) -> Callable[..., object]:
    return lambda *_args, **_kwargs: output


def _start_of_graph(_below: nn.Module, _inputs: object, output: Tensor | tuple[Tensor, ...]) -> object:
    """Reentrant checkpointing gives a layer no gradients unless its input wants one."""
    states = output if isinstance(output, Tensor) else output[0]
    if not torch.is_grad_enabled() or states.requires_grad:
        return None
    states = states.detach().requires_grad_(True)
    return states if isinstance(output, Tensor) else (states, *output[1:])
