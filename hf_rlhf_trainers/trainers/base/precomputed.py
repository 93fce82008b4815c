"""A reference that runs once, before training, and then takes no memory."""

from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object, tqdm
from torch import Tensor, nn

from ...checkpoints.folder import SavedFolder
from ...checkpoints.names import REFERENCE_SCORES_NAME
from ...checkpoints.tensor_files import read_tensors, write_tensors
from ...data.batches import response_batch, row_digests
from ...distributed.collectives import all_reduce_max
from ...distributed.sharding import has_shards, loading_whole
from ...forward.actions import action_mask, by_row
from ...forward.language import batch_objection
from ...introspection import is_encoder_decoder
from ...kernels.cross_entropy import IGNORE_INDEX
from .reference import ReferenceMixin


class PrecomputedMixin(ReferenceMixin):
    """With `precompute_ref_log_probs`, keeps each response's log-probability under the reference, by its tokens.

    No copy is made: until its first update the policy is that copy. A given model stays outside the engine, which
    could not let go of it. Checkpoints hold the numbers.
    """

    def _responses(self, model: nn.Module, inputs: Mapping[str, Any]) -> tuple[dict[str, Tensor], bool]:
        """A collator's batch as an `ActionRunner` takes it, and whether it takes the fast path."""
        batch = response_batch(inputs, is_encoder_decoder(self.model))
        return batch, self._path(model, None if is_encoder_decoder(self.model) else batch_objection(batch)).fast

    def _known_log_probs(self, batch: Mapping[str, Tensor]) -> Tensor | None:
        """[rows] the reference's, or None if it has to run."""
        if not self.args.precompute_ref_log_probs:
            return None
        found = [self._known.get(digest) for digest in row_digests(batch, is_encoder_decoder(self.model))]
        # A sharded reference runs in every process or in none.
        if not (all_reduce_max(None in found, self.args.device) if has_shards(self.model) else None in found):
            return torch.tensor(found, device=batch["labels"].device)
        if self._reference_is_gone:
            raise ValueError(
                "precompute_ref_log_probs left no reference for rows that were neither in train_dataset nor in "
                "eval_dataset when training began. Add them there, or pass a new trainer this model and a ref_model."
            )
        return None

    def _add_companions(self, model: Any, source: Any) -> None:
        self._known: dict[int, float] = {}
        self._reference_is_gone = False
        super()._add_companions(model, source)

    def _whole_reference(self, model: Any) -> Any:
        if not self.args.precompute_ref_log_probs:
            return super()._whole_reference(model)
        if self._ref_model is None:
            return model.pretrained_model
        with loading_whole():
            given = self._given_reference(model).eval()
        if has_shards(given):
            raise ValueError("With precompute_ref_log_probs a ref_model cannot be sharded, so pass its name.")
        return given

    def _reference_log_probs(self, batch: Mapping[str, Tensor], fast: bool, temperature: float = 1.0) -> Tensor:
        with self._given_reference_on_device():
            return super()._reference_log_probs(batch, fast, temperature)

    @contextmanager
    def _given_reference_on_device(self) -> Iterator[None]:
        """It comes from the CPU and goes back, since the script may still hold it."""
        runner = self._reference_runner
        is_apart = self.args.precompute_ref_log_probs and runner is not None and self._ref_model is not None
        if runner is None or not is_apart or runner.model.device.type != "cpu" or self.args.device.type == "cpu":
            yield
            return
        try:
            runner.model.to(self.args.device)
            yield
        finally:
            runner.model.cpu()

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        if self.args.precompute_ref_log_probs and not all(isinstance(each, Sized) for each in self._known_datasets()):
            raise ValueError("precompute_ref_log_probs goes through all the data first, so it cannot take a stream.")
        prepared = super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        if not self.args.precompute_ref_log_probs:
            return prepared
        if resume_from_checkpoint is not None and self._reference_runner is not None and not self._has_ref_model:
            if not self._known:
                raise ValueError(f"{resume_from_checkpoint} holds only the model, and none of the reference's numbers.")
            self._reference_is_gone = True  # It was the policy, which has been trained since.
        with self._given_reference_on_device():
            for dataset in self._known_datasets():  # On resuming, this finds any new rows before the first step.
                self._precompute(dataset)
        if self._reference_runner is not None:
            self._reference_runner, self._reference_is_gone = None, True
            # Only `model_init` needs a given model again.
            self._ref_model = self._ref_model if self.model_init else None
        return prepared

    def _known_datasets(self) -> list[Any]:
        evaluation = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        return [dataset for dataset in (self.train_dataset, *evaluation) if dataset is not None]

    def _precompute(self, dataset: Any) -> None:
        def summed(batch: Mapping[str, Tensor], fast: bool) -> Tensor:
            return by_row(self._reference_log_probs(batch, fast), action_mask(batch["labels"] != IGNORE_INDEX)).sum(1)

        found: dict[int, float] = {}
        with torch.no_grad(), self.compute_loss_context_manager(), torch.random.fork_rng(devices=[]):
            for inputs in tqdm(self._whole_dataloader(dataset), desc="Reference", disable=self.args.disable_tqdm):
                batch, fast = self._responses(self.model_wrapped, self._prepare_inputs(inputs))
                if self._known_log_probs(batch) is None:
                    log_probs = self.model_wrapped(within=partial(summed, batch, fast)).tolist()
                    found |= zip(row_digests(batch, is_encoder_decoder(self.model)), log_probs, strict=True)
        self._known.update(gather_object(list(found.items())))

    def _checkpoint_needs(self) -> list[tuple[str, ...]]:
        return super()._checkpoint_needs() + [(REFERENCE_SCORES_NAME,)] * bool(self.args.precompute_ref_log_probs)

    def _save_checkpoint_extras(self, folder: Path) -> None:
        super()._save_checkpoint_extras(folder)
        if self.args.precompute_ref_log_probs and self.args.should_save:
            tensors = {"digests": torch.tensor([*self._known]), "log_probs": torch.tensor([*self._known.values()])}
            write_tensors(folder / REFERENCE_SCORES_NAME, tensors)

    def _restore_reference(self, saved: SavedFolder) -> None:
        super()._restore_reference(saved)
        if self.args.precompute_ref_log_probs:
            tensors = read_tensors(saved.required(REFERENCE_SCORES_NAME))
            self._known = dict(zip(tensors["digests"].tolist(), tensors["log_probs"].tolist(), strict=True))
