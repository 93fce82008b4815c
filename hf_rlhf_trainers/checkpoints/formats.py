"""Where we and other libraries keep a head and a backbone.

| Written by | Head | Backbone |
| --- | --- | --- |
| Us, LLaMA-Factory, ChatGLM-Efficient-Tuning | `value_head.safetensors` or `.bin` | Standard |
| TRL | `v_head.summary.*`, among the weights | Standard, or under `pretrained_model.` |
| trlx | `v_head.*` or `ilql_heads.v_head.*`, likewise | Under `base_model.` |
| OpenRLHF, stock classifiers | `score.*` or the config's `value_head_prefix`, likewise | Standard |
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor
from transformers.utils import CONFIG_NAME, WEIGHTS_NAME

from .folder import SavedFolder
from .names import HEAD_NAME, PICKLED_HEAD_NAME, TRAINABLE_NAME
from .tensor_files import read_tensors, tensor_shapes, under

ADAPTER_PREFIX = "base_model.model."
VALUE_HEAD = "v_head"
STOCK_HEAD = "score"
ILQL_HEADS = "ilql_heads"
_VALUE_HEAD_NAMES = (VALUE_HEAD, "summary", "ilql_heads.v_head")
_BESIDE_BACKBONE = ("v_head.", "frozen_head.", "ilql_heads.")


@dataclass(frozen=True)
class StoredHead:
    """A head with one output, as it was found.

    Attributes:
        name: `VALUE_HEAD` for a language model's value head, or else the name of a reward model's head.
        tensors: `weight` and perhaps `bias`; for an MLP the same under `0.` and `2.`.
        file: Where it was found.
        is_stock: It is the `score` layer of a stock classifier, which opens the folder as it is.
    """

    name: str
    tensors: dict[str, Tensor]
    file: Path
    is_stock: bool = False


def find_head(saved: SavedFolder, name: str | None = None) -> StoredHead | None:
    """The head in any checkpoint format, or None. `name` is one more name to look under."""
    settings = saved.metadata.head
    named = settings.name if settings else saved.json(CONFIG_NAME).get("value_head_prefix")
    names = list(dict.fromkeys(filter(None, (named, name, *_VALUE_HEAD_NAMES, STOCK_HEAD, "value_head"))))

    if own := saved.required(HEAD_NAME) if settings else saved.file(HEAD_NAME, PICKLED_HEAD_NAME):
        if (head := _pick(names, read_tensors(own), own)) is None:
            raise ValueError(f"{own} holds no head that has a known name: {sorted(tensor_shapes(own))[:5]}.")
        return head
    pattern = _pattern(names)
    if saved.metadata.base_model:
        file = saved.required(TRAINABLE_NAME)
        tensors = read_tensors(file, list(filter(pattern.fullmatch, tensor_shapes(file))))
        return _pick(names, tensors, file, among_weights=True)
    if not saved.adapter_config:
        tensors = saved.read(pattern.fullmatch)
        return _pick(names, tensors, saved.place(next(iter(tensors))), among_weights=True) if tensors else None
    if (beside := saved.file(WEIGHTS_NAME)) and (head := _pick(_VALUE_HEAD_NAMES, read_tensors(beside), beside)):
        return head
    wanted = [key for key in tensor_shapes(saved.adapter_file) if pattern.fullmatch(key.removeprefix(ADAPTER_PREFIX))]
    tensors = {key.removeprefix(ADAPTER_PREFIX): each for key, each in read_tensors(saved.adapter_file, wanted).items()}
    return _pick(names, tensors, saved.adapter_file, among_weights=True)


def find_ilql_heads(saved: SavedFolder) -> StoredHead | None:
    """All of ILQL's heads, which we and trlx keep under the same names, or None."""
    if (v_head := find_head(saved)) is None:
        return None
    prefix, is_among_weights = f"{ILQL_HEADS}.", v_head.file.name in saved.stored.values()
    tensors = saved.read(lambda name: name.startswith(prefix)) if is_among_weights else read_tensors(v_head.file)
    return StoredHead(ILQL_HEADS, under(prefix, tensors), v_head.file) if under(prefix, tensors) else None


def no_head_error(saved: SavedFolder) -> ValueError:
    """The error for a folder that is to give scores, and in which `find_head` found nothing."""
    if saved.adapter_config:
        return ValueError(
            f"The adapter at {saved} holds no trained reward head, in {saved.adapter_file.name} or in {HEAD_NAME}. "
            "A language model's adapter has none, and OpenRLHF's LoRA saves leave theirs out."
        )
    return ValueError(
        f"{saved} has no trained reward head that reads the last token, in {saved.place('').name} or in {HEAD_NAME}. "
        "from_backbone starts a new one, and RewardScorer opens an encoder's stock classifier."
    )


def backbone_prefix(names: Iterable[str]) -> str:
    """What a wrapper put in front of all its backbone's tensors, or ''."""
    backbone = [name for name in names if not name.startswith(_BESIDE_BACKBONE)]
    prefixes = ("pretrained_model.", "base_model.") if backbone else ()
    return next((prefix for prefix in prefixes if all(name.startswith(prefix) for name in backbone)), "")


def read_backbone(saved: SavedFolder) -> dict[str, Tensor]:
    """A full model's tensors without heads and without a wrapper's prefix."""
    prefix, tensors = backbone_prefix(saved.stored), saved.read(lambda name: not name.startswith(_BESIDE_BACKBONE))
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}


def _pattern(names: Iterable[str]) -> re.Pattern[str]:
    return re.compile(rf"(?:{'|'.join(map(re.escape, names))})\.(?:summary\.)?((?:\d+\.)?(?:weight|bias))")


def _pick(
    names: Iterable[str], tensors: Mapping[str, Tensor], file: Path, among_weights: bool = False
) -> StoredHead | None:
    for name in names:
        matches = ((_pattern([name]).fullmatch(key), tensor) for key, tensor in tensors.items())
        if found := {match[1]: tensor for match, tensor in matches if match}:
            kind = VALUE_HEAD if name in _VALUE_HEAD_NAMES else name
            return StoredHead(kind, found, file, is_stock=among_weights and name == STOCK_HEAD)
    return None
