"""What a run keeps in its checkpoints besides the model, the optimizer and the stock state."""

from pathlib import Path

from ...checkpoints.folder import SavedFolder
from ...wrapper import Model


class CheckpointPart:
    """State that a resumed run needs and a saved model does not. Every process calls each method."""

    def required_files(self, model: Model) -> list[tuple[str, ...]]:
        """The files without which a checkpoint is incomplete, each with those that may take its place."""
        return []

    def reason_not_to_save(self) -> str | None:
        """Why this step must get no checkpoint, or None."""
        return None

    def save(self, folder: Path, model: Model) -> None:
        """Write into a checkpoint that is not yet published."""

    def load(self, saved: SavedFolder | None, model: Model) -> None:
        """Begin a run from this checkpoint, or with None afresh. The model is not yet wrapped or sharded."""
