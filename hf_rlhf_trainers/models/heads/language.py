"""What language models with heads of ours share: opening, running and generating."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import field, make_dataclass
from functools import cache
from typing import Any, Self, cast

from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.generation import BaseStreamer
from transformers.utils import ModelOutput

from ...checkpoints.folder import SavedFolder, is_name
from ...forward.modes import in_eval_mode
from ...introspection import check_has_decoder, is_encoder_decoder, is_language_model, virtual_tokens
from ...wrapper import InnerModel
from ..options import Loading
from ..peft.files import load_adapter
from ..peft.setup import language_task
from ..policy_wrapper import unwrap_policy
from ..pretrained import build_model, language_model_class, open_model, read_config
from ..quantization import prepare_quantized
from .base import BUILDING_OPTIONS, ModelWithHead, refuse_loading_options


class LanguageModelWithHead(ModelWithHead, ABC):
    """A causal language model or an encoder-decoder, and a head.

    Every `forward` takes `within=f`, and then returns just `f()`. A trainer thereby makes several passes through the
    model's parts, and through the auxiliary models, in what DDP, DeepSpeed and FSDP see as one.

    Attributes:
        companions: A trainer's auxiliary models, such as a critic. Only that trainer saves them.
    """

    _is_encoder_decoder: bool

    def __init__(self, pretrained_model: InnerModel, head: nn.Module, head_name: str) -> None:
        super().__init__(unwrap_policy(pretrained_model), head, head_name)
        if not is_language_model(pretrained_model):
            raise ValueError(
                f"{type(self).__name__} needs a language model, not {type(self.transformers_model).__name__}."
            )
        self._check_kind(self.config)
        self.companions = nn.ModuleDict()

    @classmethod
    def from_config(cls, config: PreTrainedConfig, **options: Any) -> Self:
        """Build a model with random weights. `options` are those of `from_pretrained` that need no saved weights."""
        cls._check_kind(config)
        building = {name: options.pop(name) for name in BUILDING_OPTIONS if name in options}
        return cls.from_pretrained(build_model(language_model_class(config), config, **building), **options)

    @classmethod
    @abstractmethod
    def from_pretrained(cls, source: str | os.PathLike[str] | nn.Module, **options: Any) -> Self:
        """Open a name or a folder, or wrap a live model."""

    def generate(self, inputs: Tensor | None = None, *args: Any, **options: Any) -> Any:
        """Call the language model's `generate`, with dropout off, and with the cache on unless you turn it off."""
        if args:
            options["generation_config"], *surplus = args
            if surplus:
                raise TypeError(
                    "generate takes only the input and a generation config as positional arguments. Pass the others "
                    "by keyword."
                )
        if inputs is not None:
            options["input_ids"] = inputs
        if getattr(options.get("generation_config"), "use_cache", None) is None:
            options.setdefault("use_cache", True)  # Training switches it off in the config.
        if options.get("streamer") is not None:
            options["streamer"] = _Uncopied(options["streamer"])
        with in_eval_mode(self):  # In training mode, checkpointed layers drop the cache.
            return cast(Any, self.pretrained_model).generate(**options)

    @classmethod
    def _check_kind(cls, config: PreTrainedConfig) -> None:
        if bool(config.is_encoder_decoder) != cls._is_encoder_decoder:
            own, other = ("Seq2Seq", "Causal") if cls._is_encoder_decoder else ("Causal", "Seq2Seq")
            raise ValueError(f"A {config.model_type} model needs {cls._public_name().replace(own, other)}.")
        check_has_decoder(config)

    @classmethod
    def _open_language_model(
        cls, source: str | os.PathLike[str] | nn.Module, options: dict[str, Any]
    ) -> tuple[InnerModel, SavedFolder | None, Mapping[str, Tensor]]:
        """The model with its adapter, its folder unless it is a live one, and `Opened.overwritten`."""
        if not is_name(source):
            refuse_loading_options(source, options)
            if not hasattr(source, "config"):
                raise TypeError(f"Expected a name or a model, not {type(source).__name__}. from_config takes a config.")
            return cast(InnerModel, source), None, {}
        loading = Loading.parse(options)
        saved = loading.folder(source)
        cls._check_kind(config := read_config(saved, loading))
        opened = open_model(language_model_class(config), saved, loading)
        opened.check()
        if not saved.adapter_config:
            return opened.model, saved, opened.overwritten
        prepare_quantized(opened.model)
        adapted = load_adapter(opened.model, saved, language_task(opened.model), trainable=True)
        return adapted.eval(), saved, opened.overwritten

    def _without_prompt(self, values: Tensor, inputs: Mapping[str, Any]) -> Tensor:
        """[rows, length, ...] without what prompt tuning put in front."""
        names = ("decoder_input_ids", "decoder_inputs_embeds", "labels") if is_encoder_decoder(self) else ()
        tokens = next((inputs[name] for name in (*names, "input_ids", "inputs_embeds") if name in inputs), None)
        return values[:, -tokens.shape[1] :] if virtual_tokens(self) and tokens is not None else values


def extended_output(output_class: type, added: tuple[str, ...], fields: Mapping[str, object]) -> ModelOutput:
    """The language model's own kind of output, whose fields differ by architecture and release, with `added` ones."""
    return _extended(output_class, added)(**fields)


@cache
def _extended(output_class: type, added: tuple[str, ...]) -> type:
    fields = [(name, Tensor | None, field(default=None)) for name in added]
    pickling = {"__reduce__": lambda output: (extended_output, (output_class, added, dict(output)))}
    return make_dataclass(f"{output_class.__name__}WithValue", fields, bases=(output_class,), namespace=pickling)


class _Uncopied:
    """A streamer that survives peft's deep copy of `generate`'s keywords, whose copy nobody would be reading."""

    def __init__(self, streamer: BaseStreamer) -> None:
        self.put, self.end = streamer.put, streamer.end

    def __deepcopy__(self, _memo: object) -> Self:
        return self
