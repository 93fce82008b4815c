"""Weights that a trainer's loss, or a given optimizer, never reaches."""

from typing import Any

from torch import nn
from transformers import Trainer


class UnusedWeightsMixin(Trainer):
    """Freezes them while it trains. Else DDP would wait for them, ZeRO decay them, and FSDP fail to resume."""

    _idle_names: frozenset[str] = frozenset()

    def __init__(self, **arguments: Any) -> None:
        model, optimizer = arguments["model"], arguments["optimizers"][0]
        given = list(model.parameters()) if optimizer is not None and isinstance(model, nn.Module) else []
        super().__init__(**arguments)
        if given:
            held = (weight for group in optimizer.param_groups for weight in group["params"])
            known = {*map(id, given), *map(id, held), *map(id, self._unused_weights())}
            if new := [
                name for name, each in self.model.named_parameters() if each.requires_grad and id(each) not in known
            ]:
                raise ValueError(
                    f"The optimizer lacks {new[:3]}, which the trainer added to the model, so they would never train. "
                    "Build the optimizer on a model that has them, or pass optimizer_cls_and_kwargs."
                )

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Train as the stock class does."""
        try:
            return super().train(*args, **kwargs)
        finally:
            self._let_idle_weights_train(True)
            self._idle_names = frozenset()

    def _save(self, *args: Any, **kwargs: Any) -> None:
        self._let_idle_weights_train(True)  # A save of the trainable parameters holds these too.
        try:
            super()._save(*args, **kwargs)
        finally:
            self._let_idle_weights_train(False)

    def _let_idle_weights_train(self, trains: bool) -> None:
        state = self.model.state_dict(keep_vars=True) if self._idle_names else {}
        for name in self._idle_names:  # By name, since FSDP replaces parameters.
            state[name].requires_grad_(trains)

    def _unused_weights(self) -> list[Any]:
        """Those of `self.model`."""
        return []

    def _idle_weights(self) -> list[Any]:
        """All that is frozen for this run."""
        return self._unused_weights()

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        unused = {id(weight) for weight in self._idle_weights() if weight.requires_grad}
        for name, weight in self.model.state_dict(keep_vars=True).items() if unused else ():
            if id(weight) in unused:
                self._idle_names |= {name}
                weight.requires_grad_(False)
        return super()._prepare_for_training(*args, **kwargs)
