"""A reference that runs once, before training, and then takes no memory."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from accelerate.utils import gather_object
from torch import Tensor

from ...checkpoints.folder import SavedFolder
from ...checkpoints.names import REFERENCE_SCORES_NAME
from ...checkpoints.tensor_files import read_tensors, write_tensors
from ...data.batches import TokenBatch, row_digests
from ...distributed.collectives import all_reduce_max
from ...distributed.sharding import has_shards, loading_whole
from ...forward.runner import ModelRunner
from ...introspection import Model
from .model_kinds import Policy
from .reference import Reference


class PrecomputedReference(Reference):
    """Keeps each response's log-probability under the reference, by its tokens. Checkpoints hold the numbers.

    No copy is made: until its first update the policy is that copy. A given model stays outside the distributed
    backend, which could not let go of it.
    """

    def attach(self, policy: Policy, renew: bool) -> None:
        self._known: dict[int, float] = {}
        self._is_gone = False
        super().attach(policy, renew)

    def logprobs(self, policy: ModelRunner, batch: TokenBatch, temperature: float = 1.0) -> Tensor:
        with self._given_model_on_device():
            return super().logprobs(policy, batch, temperature)

    def cached(self, batch: TokenBatch, model: Model) -> Tensor | None:
        found = [self._known.get(digest) for digest in row_digests(batch)]
        # A sharded reference runs in every process or in none.
        if not (all_reduce_max(None in found, self._args.device) if has_shards(model) else None in found):
            return torch.tensor(found, device=batch.device)
        if self._is_gone:
            raise ValueError(
                "precompute_ref_log_probs left no reference for rows that were neither in train_dataset nor in "
                "eval_dataset when training began. Add them there, or pass a new trainer this model and a ref_model."
            )
        return None

    def precompute(self, policy: ModelRunner, datasets: Iterable[Iterable[TokenBatch]], keep_given: bool) -> None:
        """Run the batches whose numbers are not known yet, and then let go of a whole model."""

        def summed(batch: TokenBatch) -> dict[str, Tensor]:
            return {"sums": self.logprobs(policy, batch).sum(1)}

        for batches in datasets:
            found: dict[int, float] = {}
            with self._given_model_on_device(), torch.no_grad(), torch.random.fork_rng(devices=[]):
                for batch in batches:
                    if self.cached(batch, policy.model) is None:
                        sums = policy.redirect(partial(summed, batch))["sums"].tolist()
                        found |= zip(row_digests(batch), sums, strict=True)
            self._known.update(gather_object(list(found.items())))
        if self._runner is not None:
            self._runner, self._is_gone, self._given = None, True, self._given if keep_given else None

    def required_files(self, model: Model) -> list[tuple[str, ...]]:
        return [*super().required_files(model), (REFERENCE_SCORES_NAME,)]

    def save(self, folder: Path, model: Model) -> None:
        super().save(folder, model)
        if self._args.should_save:
            tensors = {"digests": torch.tensor([*self._known]), "log_probs": torch.tensor([*self._known.values()])}
            write_tensors(folder / REFERENCE_SCORES_NAME, tensors)

    def load(self, saved: SavedFolder | None, model: Model) -> None:
        super().load(saved, model)
        if saved is not None and self._runner is not None and not self._is_given:
            if not self._known:
                raise ValueError(f"{saved} holds only the model, and none of the reference's numbers.")
            self._is_gone = True  # It was the policy, which has been trained since.

    def _restore(self, saved: SavedFolder, model: Model) -> None:
        super()._restore(saved, model)
        tensors = read_tensors(saved.required(REFERENCE_SCORES_NAME))
        self._known = dict(zip(tensors["digests"].tolist(), tensors["log_probs"].tolist(), strict=True))

    def _whole_model(self, policy: Policy) -> Model:
        if self._given is None:
            return policy.pretrained_model
        with loading_whole():
            given = self._load_given(self._given, policy).eval()
        if has_shards(given):
            raise ValueError("With precompute_ref_log_probs a ref_model cannot be sharded, so pass its name.")
        return given

    @contextmanager
    def _given_model_on_device(self) -> Iterator[None]:
        """It comes from the CPU and goes back, since the script may still hold it."""
        given = self._runner.model if self._runner is not None and self._is_given else None
        if given is None or given.device.type != "cpu" or self._args.device.type == "cpu":
            yield
            return
        try:
            given.to(self._args.device)
            yield
        finally:
            given.cpu()
