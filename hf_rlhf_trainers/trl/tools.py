"""Failed tool calls as TRL reports them, since the model reads those words."""

from collections.abc import Sequence

from ..rollouts.tools import Toolbox


class TrlToolbox(Toolbox):
    """A turn whose call cannot be read is a final answer."""

    answers_unreadable = False

    def no_such_tool(self, name: str, names: Sequence[str]) -> str:
        return f"Tool {name} not found."

    def describe(self, failure: BaseException) -> str:
        return str(failure)
