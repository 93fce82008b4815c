"""Weights that a run does not train, and what the user should hear of them."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from ...checkpoints.folder import SavedFolder
from ...checkpoints.names import FROZEN_TOWERS_NAME
from ...checkpoints.resuming import has_optimizer
from ...host import on_host
from ...introspection import Model, forward_parameters, is_peft_model
from ...models.heads.policy import PolicyWithValueHead
from ...models.precision import share_rounded_away
from ...models.towers import TEXT_INPUTS, tower_names, tower_weights
from ...models.vocabulary import frozen_untrained_tokens
from .checkpointer import CheckpointPart

_NOTABLE_SHARE = 0.1  # Norms, whose weights are near 1, are lost at any rate.


class FrozenWeights(CheckpointPart):
    """Freezes for one run what its loss never reaches: spare heads, and the towers of a model that reads only text.

    Else DDP would wait for those weights, ZeRO decay them, and FSDP fail to resume.
    """

    def __init__(self, should_save: bool, warn: Callable[..., None]) -> None:
        self._should_save, self._warn = should_save, warn
        self._names: set[str] = set()
        self._towers: tuple[str, ...] = ()
        self._untrained_tokens: Tensor | None = None

    def freeze(self, model: Model, unused: Iterable[nn.Parameter], text_alone: bool, saved: SavedFolder | None) -> None:
        """Freeze the `unused` weights; and the towers, unless a batch or a resumed optimizer may need them."""
        were_optimized = saved is not None and has_optimizer(saved.name) and not saved.file(FROZEN_TOWERS_NAME)
        models = [model, *getattr(model, "companions", {}).values()] if text_alone and not were_optimized else []
        self._towers = tuple(dict.fromkeys(name for each in models for name in tower_names(each)))
        weights = (*unused, *(weight for each in models for weight in tower_weights(each)))
        if idle := {id(weight) for weight in weights if weight.requires_grad}:
            self._names |= {name for name, weight in model.state_dict(keep_vars=True).items() if id(weight) in idle}
            self._set_trainable(model, False)

        if not any(weight.requires_grad for weight in model.parameters()):
            advice = " Load its adapter with is_trainable=True, or pass its folder." * is_peft_model(model)
            raise ValueError(f"The model has no trainable parameter.{advice}")

    def release(self, model: Model) -> None:
        """End the run."""
        self._set_trainable(model, True)
        self._names = set()

    @contextmanager
    def released(self, model: Model) -> Iterator[None]:
        """For a save, which holds these weights too if it holds only the trainable ones."""
        self._set_trainable(model, True)
        try:
            yield
        finally:
            self._set_trainable(model, False)

    def watch_labels(self, model: Model, tokenizer: PreTrainedTokenizerBase | None) -> None:
        """Have `check_batch` look for labels whose embeddings were never trained, and are frozen."""
        ids = frozen_untrained_tokens(model, tokenizer)
        self._untrained_tokens, self._tokenizer = torch.tensor(ids) if ids else None, tokenizer

    def check_batch(self, model: Model, inputs: Mapping[str, object]) -> None:
        """Say so if a batch could only be learnt by weights that are frozen."""
        for name in inputs.keys() & forward_parameters(model) - TEXT_INPUTS if self._towers else ():
            if isinstance(value := inputs[name], Tensor) and value.is_floating_point():
                self._warn(
                    f"A batch holds {name}, but {', '.join(self._towers)} will not train. That part of the model was "
                    f"frozen because the first training row has only text. To train it too, put a row with {name} "
                    "first."
                )
        if self._untrained_tokens is None or not isinstance(labels := inputs.get("labels"), Tensor):
            return
        labels = on_host(labels)
        if ids := labels[torch.isin(labels, self._untrained_tokens)].unique().tolist()[:5]:
            self._untrained_tokens = None
            tokens = "" if self._tokenizer is None else f" ({self._tokenizer.convert_ids_to_tokens(ids)})"
            self._warn(
                f"The labels use the token ids {ids}{tokens}, whose embeddings were never trained and are frozen, so "
                "the model can hardly learn them. Name such ids in the adapter's trainable_token_indices, or the "
                "embedding layers in its modules_to_save.",
                in_any_process=True,
            )

    def check_updates(self, optimizer: torch.optim.Optimizer) -> None:
        """Say so if bf16 weights are as good as frozen at this learning rate."""
        if (share := share_rounded_away(optimizer)) > _NOTABLE_SHARE:
            self._warn(
                f"The weights are bf16, and at this learning rate the updates of about {share:.0%} of them will round "
                "away. Load the model with dtype=torch.float32 and set bf16=True, or train an adapter."
            )

    def check_policy(self, model: Model) -> None:
        """Say so if only a policy's value head would train."""
        is_adapted = isinstance(model, PolicyWithValueHead) and is_peft_model(model)
        if is_adapted and not any(each.requires_grad for each in model.get_submodule("pretrained_model").parameters()):
            self._warn("The adapter is frozen, so the policy will not change. Load it with is_trainable=True.")

    def save(self, folder: Path, model: Model) -> None:
        if self._towers and self._should_save:
            (folder / FROZEN_TOWERS_NAME).write_text(json.dumps(self._towers) + "\n", encoding="utf-8")

    def _set_trainable(self, model: Model, trains: bool) -> None:
        state = model.state_dict(keep_vars=True) if self._names else {}
        for name in self._names:  # By name, since FSDP replaces parameters.
            state[name].requires_grad_(trains)


def optimized_weights(model: object, adds_adapter: bool) -> list[nn.Parameter]:
    """The weights that a given optimizer can hold. Raises if the trainer has yet to create those that train."""
    weights = list(model.parameters()) if isinstance(model, nn.Module) else []
    if (model is not None and not weights) or adds_adapter:
        raise ValueError(
            "The optimizer cannot hold the weights that the trainer is about to create from a name, a config or a "
            "peft_config. Pass the finished model, or optimizer_cls_and_kwargs instead of optimizers."
        )
    return weights


def check_optimizer(optimizer: torch.optim.Optimizer, model: Model, may_lack: Iterable[nn.Parameter]) -> None:
    """Raise if a given optimizer lacks trainable weights of `model`, other than those that it `may_lack`."""
    known = {*map(id, may_lack), *(id(weight) for group in optimizer.param_groups for weight in group["params"])}
    if new := [name for name, weight in model.named_parameters() if weight.requires_grad and id(weight) not in known]:
        raise ValueError(
            f"The optimizer that you passed lacks {new[:3]}, which the trainer added to the model, so they would "
            "never train. Build the optimizer on a model that has them, or pass optimizer_cls_and_kwargs."
        )
