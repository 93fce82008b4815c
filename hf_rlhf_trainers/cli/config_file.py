"""A command's YAML file, with its anchors and merge keys."""

import difflib
import re
from collections.abc import Mapping
from pathlib import Path

import yaml

from .usage import UsageError, nearest

_STANDARD = "tag:yaml.org,2002:"
_MAX_EXPANSION = 1_000_000  # In characters. Nested aliases grow exponentially.


class _Loader(yaml.SafeLoader):
    """Also reads `1e-4` as a number, which YAML 1.1 does not, and refuses aliases that would expand without end.

    Attributes:
        anchor_positions: Where in the file each anchor is defined.
    """

    def __init__(self, path: str) -> None:
        super().__init__(Path(path).expanduser().read_bytes())
        self.anchor_positions: list[int] = []
        self._path, self._expansion = path, 0
        self._sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: object) -> yaml.Node:
        """Read one node, and keep its size with all aliases written out."""
        event, before = self.peek_event(), self._expansion
        node = super().compose_node(parent, index)
        if isinstance(event, yaml.AliasEvent):
            place = f"{self._path}, line {event.start_mark.line + 1}"
            if node not in self._sizes:
                raise UsageError(f"{place}: *{event.anchor} is used inside its own definition.")
            self._expansion += self._sizes[node]
            if self._expansion > _MAX_EXPANSION:
                raise UsageError(f"{place}: the file's aliases expand to more than {_MAX_EXPANSION:,} characters.")
            return node
        self._sizes[node] = 1 + node.end_mark.index - node.start_mark.index + self._expansion - before
        self.anchor_positions += [node.start_mark.index] if event.anchor else []
        return node


_Loader.add_implicit_resolver(f"{_STANDARD}float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")


def read_config(path: str, known: Mapping[str, str]) -> dict[str, tuple[object, str]]:
    """The value and the place of each option that the file sets.

    `known` gives the option for each name. A value stays text, as a flag's is, or `save_strategy: no` would be false.
    """
    if not Path(path).expanduser().is_file():
        raise UsageError(f"There is no config file {path}.")
    try:
        return _entries(_Loader(path), path, known)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{path}{line}: this is not valid YAML: {error.problem}.") from None
    except yaml.YAMLError:
        raise UsageError(f"{path} is not text in UTF-8 or UTF-16.") from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply to be read.") from None


def _entries(loader: _Loader, path: str, known: Mapping[str, str]) -> dict[str, tuple[object, str]]:
    if (root := loader.get_single_node()) is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise UsageError(f"{path} must hold lines of `option: value`.")
    own_keys, own_names, entries = {key for key, _ in root.value}, set(), {}
    loader.flatten_mapping(root)  # Merged keys come first, so the file's own replace them.
    for key, value in root.value:
        place = f"{path}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode):
            raise UsageError(f"{place}: an option's name must be a single word.")
        name = key.value.replace("-", "_")
        if (name := known.get(name, name)) in own_names:
            raise UsageError(f"{place}: {name} is set a second time.")
        own_names |= {name} if key in own_keys else set()
        if name in known:
            entries[name] = (_as_given(loader, value), place)
            continue
        defines_anchor = any(key.end_mark.index <= each < value.end_mark.index for each in loader.anchor_positions)
        is_typo = not name.startswith(("x_", "_", ".")) and difflib.get_close_matches(name, known, cutoff=0.85)
        if is_typo or not defines_anchor:
            raise UsageError(f"{place}: there is no option {name}.{nearest(name, known)}")
    return entries


def _as_given(loader: _Loader, node: yaml.Node) -> object:
    if isinstance(node, yaml.SequenceNode):
        return [_as_given(loader, item) for item in node.value]
    is_text = isinstance(node, yaml.ScalarNode) and node.tag.startswith(_STANDARD)
    is_text = is_text and not node.tag.endswith(":null") and "python" not in node.tag
    return node.value if is_text else loader.construct_object(node, deep=True)
