"""How datasets are read, for trainers and for the data check alike."""

from collections.abc import Collection
from dataclasses import dataclass, field

from .columns import ColumnMapping

MAX_LENGTH_STRATEGIES = ("truncate", "drop", "raise")
TRAIN_ON = ("answers", "last_answer", "all")
PREDICT_TURNS = ("last", "all")


@dataclass(frozen=True)
class DataOptions:
    """The training arguments of the same names. `seed` decides which rows are sampled or held out."""

    columns: ColumnMapping = field(default_factory=ColumnMapping)
    data_encoding: str | None = None
    skip_bad_rows: bool = False
    max_length_strategy: str = "truncate"
    train_on: str = "answers"
    seed: int = 42
    predict_turns: str = "last"

    def __post_init__(self) -> None:
        check_choice("max_length_strategy", self.max_length_strategy, MAX_LENGTH_STRATEGIES)
        check_choice("train_on", self.train_on, TRAIN_ON)
        check_choice("predict_turns", self.predict_turns, PREDICT_TURNS)
        try:
            "".encode(self.data_encoding or "utf-8")
        except LookupError:
            raise ValueError(f"data_encoding must be an encoding such as cp1252; got {self.data_encoding!r}.") from None

    def row_options_in_use(self) -> list[str]:
        """The names of the options that are set, and that rows must be encoded for."""
        names = ("columns", "skip_bad_rows", "max_length_strategy", "train_on")
        return [name for name in names if getattr(self, name) != getattr(DataOptions(), name)]


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    """Raise unless the option `name` has one of `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}.")


def check_max_length(max_length: int | None) -> None:
    """Raise unless `max_length` leaves a token to read and one to predict."""
    if max_length is not None and max_length < 2:
        raise ValueError(f"max_length must be 2 or more; got {max_length}.")
