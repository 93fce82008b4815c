"""The one record that every dataset format becomes: a prompt, K responses and optional scores."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from .chat.messages import Message
from .fields import Row
from .ranking import common_start

Content = str | list[Message]


@dataclass(frozen=True)
class Record:
    """A prompt and its responses, either all text or all messages. A whole example is `prompt + response`.

    Attributes:
        prompt: What is given. Empty when each response is a whole text or conversation.
        responses: One for fine-tuning or scoring, several for ranking, none for a bare prompt.
        scores: One for each response, higher is better. Without them the responses are best first.
        margin: How far ahead a better response should score.
        template_options: Keywords for the chat template, such as `tools`.
        format: The name of the format that the row was in.
        other_columns: The row's fields that its format does not read.
        warning: What its layout holds that the record does not, to follow "3 of 8 rows".
        ratings: For each response, a number or NaN for each attribute that was asked for.
    """

    prompt: Any
    responses: tuple[Any, ...]
    scores: tuple[float, ...] | None = None
    margin: float = 0.0
    template_options: Row = field(default_factory=dict)
    format: str = field(default="", compare=False)
    other_columns: Row = field(default_factory=dict, compare=False)
    warning: str = field(default="", compare=False)
    ratings: Sequence[Sequence[float]] = ()

    @property
    def is_conversation(self) -> bool:
        """Whether the prompt and responses are messages."""
        return not isinstance(self.prompt, str)

    def wholes(self) -> list[Any]:
        """The prompt joined with each response, or alone if there is none."""
        return [self.prompt + response for response in self.responses] or [self.prompt]

    def split(self) -> tuple[Any, Sequence[Any]]:
        """The prompt and what each response adds to it, also where the row does not give them apart."""
        wholes = self.wholes()
        if not self.responses:
            return self.prompt, []
        if self.is_conversation:
            turns = [turn for turn, entry in enumerate(wholes[0]) if entry["role"] == "assistant"]
            end = min(turns[-1] if turns else len(wholes[0]), common_start(*wholes))
            return wholes[0][:end], self.responses
        if self.prompt or len(wholes) == 1:
            return self.prompt, self.responses
        # Whole texts may go on alike for a few words, so their prompt is taken to end with a line or a speaker's name.
        shared = wholes[0][: common_start(*wholes)]
        line_start = shared.rfind("\n") + 1
        speaker, colon, _ = shared[line_start:].partition(":")
        end = line_start + len(speaker + colon) if line_start and colon and speaker.isalpha() else line_start
        return shared[:end], [whole[end:] for whole in wholes]

    def awaiting_reply(self) -> "Record":
        """A conversation that the assistant does not end as a bare prompt; any other record as it is."""
        if not self.is_conversation or len(self.responses) != 1:
            return self
        whole = self.prompt + self.responses[0]
        return self if whole[-1]["role"] == "assistant" else replace(self, prompt=whole, responses=())
