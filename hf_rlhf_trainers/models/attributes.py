"""The named outputs of a head that predicts ratings, and the reward that they add up to."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.utils import CONFIG_NAME

from ..checkpoints.folder import SavedFolder
from ..host import to_device

Weights: TypeAlias = Mapping[str, float] | Sequence[float] | str
"""By name, where one that is left out is 0; or one for each attribute; or either as text, such as `a=1,b=0.5`."""


@dataclass(frozen=True)
class Attributes:
    """A config's labels, and its `attribute_weights`. Only the latter tell such a head from an ordinary classifier's.

    Attributes:
        names: One for each output, in their order.
        weights: What each output is multiplied by in the reward.
    """

    names: tuple[str, ...]
    weights: tuple[float, ...]

    @classmethod
    def of(cls, config: PreTrainedConfig | None) -> "Attributes | None":
        """Those in a model's config, if it has any."""
        return cls._of_labels(getattr(config, "id2label", None), getattr(config, "attribute_weights", None))

    @classmethod
    def of_folder(cls, saved: SavedFolder) -> "Attributes | None":
        """Those of a saved classifier, or of its adapter."""
        if saved.adapter_config:
            weights = saved.metadata.attribute_weights if saved.adapter_config.get("task_type") == "SEQ_CLS" else None
            return cls._of_labels(dict(enumerate(weights or ())), weights)
        config = saved.json(CONFIG_NAME)
        # A language model that was made from such a classifier has kept its config.
        is_classifier = any(name.endswith("Classification") for name in config.get("architectures") or ())
        return cls._of_labels(config.get("id2label"), config.get("attribute_weights")) if is_classifier else None

    @classmethod
    def choose(cls, names: Sequence[str], weights: Weights | None, own: "Attributes | None") -> "Attributes | None":
        """The attributes with these `names`, or without names a model's `own`, under these `weights`.

        Without `weights`, a model's own attributes keep theirs, and the reward of new ones is their mean.
        """
        if own is None or (names and {*names} != {*own.names}):
            own = cls(tuple(names), tuple(1 / len(names) for _ in names))
        if weights is None:
            return own if own.names else None
        if not own.names:
            raise ValueError(
                "attribute_weights needs a model that predicts ratings, and this one has no attributes. Leave the "
                "option out."
            )
        by_name = _weights_by_name(weights, names or own.names)
        return cls(own.names, tuple(by_name.get(name, 0.0) for name in own.names))

    def by_name(self, values: Sequence[float]) -> dict[str, float]:
        """One value for each attribute, under its name."""
        return dict(zip(self.names, values, strict=True))

    def reward(self, outputs: Tensor) -> Tensor:
        """[rows] the weighted sum of `outputs` [rows, attributes], or [rows] for a single one, in fp32."""
        weights = to_device(torch.tensor(self.weights), outputs.device)
        return (outputs.float().view(len(outputs), len(weights)) * weights).sum(1)

    def store(self, config: PreTrainedConfig) -> None:
        """Write them into the config of a classifier with that many outputs."""
        config.id2label, config.problem_type = dict(enumerate(self.names)), "regression"
        config.label2id = {name: index for index, name in enumerate(self.names)}
        config.attribute_weights = self.by_name(self.weights)

    @classmethod
    def _of_labels(cls, labels: Mapping[int, str] | None, weights: object) -> "Attributes | None":
        names = tuple(labels[index] for index in sorted(labels, key=int)) if labels else ()
        if not isinstance(weights, Mapping) or not names or {*names} != weights.keys():
            return None
        return cls(names, tuple(float(weights[name]) for name in names))


def _weights_by_name(given: Weights, names: Sequence[str]) -> dict[str, float]:
    error = ValueError(
        f"attribute_weights must be a number for each of {', '.join(names)}, or look like '{names[0]}=1', and not be "
        f"all 0; got {given!r}."
    )
    entries: Sequence[tuple[str, str | float]]
    try:
        if isinstance(given, Mapping):
            entries = list(given.items())
        elif isinstance(given, str) and "=" in given:
            entries = [(name.strip(), text) for name, text in (entry.split("=") for entry in given.split(","))]
        else:
            values: Sequence[str | float] = given.split(",") if isinstance(given, str) else given
            entries = list(zip(names, values, strict=True))
        weights = {name: float(weight) for name, weight in entries}
    except (TypeError, ValueError):
        raise error from None
    if unknown := [name for name in weights if name not in names]:
        raise ValueError(f"attribute_weights names {unknown[0]!r}, but the attributes are {', '.join(names)}.")
    if not (any(weights.values()) and all(map(math.isfinite, weights.values()))):
        raise error
    return weights
