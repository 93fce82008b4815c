"""The tools and environments of episodes, and the answers to a policy's calls."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

from transformers.utils import get_json_schema

from ..data.chat.calls import Call
from ..data.chat.messages import Message
from ..data.errors import short
from ..data.fields import Row
from ..data.processors.prompt import Prompt
from .background import Caller, HungError, map_concurrently
from .rewards import own_copy

Tool = Callable[..., object]
EnvironmentFactory = Callable[[], object]
_THREAD_HINT = " To run tools in the main thread, set max_concurrent_tool_calls=1 and tool_timeout=None."


@dataclass
class Session:
    """What one episode can use.

    Attributes:
        prompt: With what the environment's `reset` has added, and the tools' schemas among its template options. Its
            `ids` are still those of the dataset's row.
        tools: By name.
    """

    prompt: Prompt
    tools: dict[str, Tool]
    environment: object = None


class Toolbox:
    """Gives each episode the `tools`, and an environment of its own whose public methods are tools too.

    Args:
        environment_factory: One for all rows, or several by the names in the column `environment`.
        timeout: For each call, in seconds.
        concurrency: How many episodes wait for a tool at a time. One episode's calls run in order.
        warn: Is told of each tool's first failure.

    Attributes:
        rewarding_classes: The environments' classes that have a `get_reward`.
        answers_unreadable: Whether a call that cannot be read gets an error as its result, or else ends the episode.
    """

    answers_unreadable = True

    def __init__(
        self,
        tools: Sequence[Tool] | None,
        environment_factory: EnvironmentFactory | Mapping[str, EnvironmentFactory] | None,
        caller: Caller,
        timeout: float | None,
        concurrency: int,
        warn: Callable[[str], None],
    ) -> None:
        self._tools, self._timeout, self._concurrency, self._warn = list(tools or ()), timeout, concurrency, warn
        self._caller, self._has_failed = caller, set[str]()
        self._is_by_name = isinstance(environment_factory, Mapping)
        self._factories: dict[str | None, EnvironmentFactory] = {}
        if isinstance(environment_factory, Mapping):
            self._factories.update(environment_factory.items())
        elif environment_factory is not None:
            self._factories[None] = environment_factory
        # An environment may be dear to build, so each is reset for one episode after another.
        self._pools = {name: [factory()] for name, factory in self._factories.items()}
        examples = {name: pool[0] for name, pool in self._pools.items()} or {None: None}
        self._schemas = {name: _schemas([*self._tools, *_methods(each)]) for name, each in examples.items()}
        classes = dict.fromkeys(map(type, examples.values()))
        self.rewarding_classes = [each for each in classes if hasattr(each, "get_reward")]

    @property
    def has_tools(self) -> bool:
        """Whether any episode has something to call."""
        return any(self._schemas.values())

    def start(self, prompts: Sequence[Prompt]) -> list[Session]:
        """A session for each prompt. It takes the environments of all earlier ones, and resets them in order."""
        sessions, taken = [], Counter[str | None]()
        for prompt in prompts:
            if isinstance(prompt.content, str):
                raise ValueError(
                    "With tools or an environment a prompt must be a list of messages, as in "
                    f'[{{"role": "user", "content": {short(prompt.content)}}}].'
                )
            name, environment = prompt.columns.get("environment") if self._is_by_name else None, None
            if not isinstance(name, str | None) or name not in self._schemas:
                raise ValueError(f"A row's `environment` is {short(name)}; expected one of {list(self._factories)}.")
            if self._factories:
                if taken[name] == len(pool := self._pools[name]):
                    pool.append(self._factories[name]())
                environment, taken[name] = pool[taken[name]], taken[name] + 1
                prompt = self._reset(environment, prompt)
            schemas = {"tools": self._schemas[name]} if self._schemas[name] else {}
            prompt = replace(prompt, template_options={**prompt.template_options, **schemas})
            tools = {tool.__name__: tool for tool in (*self._tools, *_methods(environment))}
            sessions.append(Session(prompt, tools, environment))
        return sessions

    def answer(self, turns: Sequence[tuple[Session, Sequence[Call]]]) -> list[list[tuple[Message, bool]]]:
        """For each call of each turn, the tool's message and whether that is an error."""
        answers: list[list[tuple[Message, bool]]] = [[] for _ in turns]

        def answer_turn(number: int) -> None:
            session, calls = turns[number]
            answers[number] = [self._answer(session, call) for call in calls]

        map_concurrently(answer_turn, range(len(turns)), self._concurrency)
        return answers

    def no_such_tool(self, name: str, names: Sequence[str]) -> str:
        """What the model is told if it calls none of these `names`."""
        return f"There is no tool {name}. The tools are: {', '.join(names)}."

    def describe(self, failure: BaseException) -> str:
        """What it is told if a tool raises."""
        return f"{type(failure).__name__}: {failure}"

    def _answer(self, session: Session, call: Call) -> tuple[Message, bool]:
        text, error = "", call.error or None  # A failure's own text may be empty.
        if error is None and call.name not in session.tools:
            error = self.no_such_tool(call.name, list(session.tools))
        if error is None:
            try:
                tool = partial(session.tools[call.name], **own_copy(call.arguments))
                text = _as_text(self._caller(tool, self._timeout))
            except (Exception, SystemExit) as failure:  # A tool may run code that the policy wrote.
                error = self.describe(failure)
                if isinstance(failure, HungError):  # It may still be at work there, so no later episode gets it.
                    error = f"The tool {call.name} timed out: {failure}."
                    for pool in self._pools.values():
                        pool[:] = [each for each in pool if each is not session.environment]
                if call.name not in self._has_failed:
                    self._has_failed.add(call.name)
                    self._warn(
                        (
                            f"The tool {call.name} failed, and the model got this as the result: {short(error)}. The "
                            "metric tools/failure_frequency counts such calls."
                        )
                        + _THREAD_HINT * ("thread" in error.lower())
                    )
        content = (text if error is None else str({"error": error})).encode(errors="replace").decode()
        return {"role": "tool", "name": call.name, "content": content}, error is not None

    def _reset(self, environment: Any, prompt: Prompt) -> Prompt:
        row = {"prompt": prompt.content, **prompt.columns}
        if self._is_by_name:
            del row["environment"]
        parameters = inspect.signature(environment.reset).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        given = {name: own_copy(value) for name, value in row.items() if takes_any or name in parameters}
        if (observation := self._caller(partial(environment.reset, **given))) is None:
            return prompt
        *earlier, last = cast(list[Message], prompt.content)
        text = _as_text(observation)
        content = last["content"] + (text if isinstance(last["content"], str) else [{"type": "text", "text": text}])
        return replace(prompt, content=[*earlier, {**last, "content": content}])


def _methods(environment: object) -> list[Tool]:
    if environment is None:
        return []
    if not callable(getattr(environment, "reset", None)):
        raise ValueError(f"An environment needs a reset method, and {type(environment).__name__} has none.")
    names = (name for name, _ in inspect.getmembers(type(environment), inspect.isfunction))
    return [getattr(environment, name) for name in names if name[0] != "_" and name not in ("reset", "get_reward")]


def _schemas(tools: Sequence[Tool]) -> list[Row]:
    schemas: dict[str, Row] = {}
    for tool in tools:
        try:
            schema = get_json_schema(tool)
        except Exception as error:  # transformers has classes of its own for some, and lets others through.
            name = getattr(tool, "__name__", short(tool))
            raise ValueError(
                f"The tool {name} must be a function with type hints and a docstring with `Args:`. {error}"
            ) from error
        if schemas.setdefault(tool.__name__, schema) is not schema:
            raise ValueError(f"Two tools are called {tool.__name__}. Rename one of them.")
    return list(schemas.values())


def _as_text(result: object) -> str:
    """A result, which may be a list of content blocks."""
    if not isinstance(result, list) or not all(isinstance(each, dict) for each in result):
        return str(result)
    kinds = {str(each.get("type")) for each in result}
    if kinds & {"image", "audio", "video"}:
        raise ValueError("an episode can read only text, and no image or sound")
    return "".join(str(each["text"]) for each in result) if kinds == {"text"} else str(result)
