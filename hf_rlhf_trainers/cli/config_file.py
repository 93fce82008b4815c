"""Options in a YAML file."""

import re
from pathlib import Path

import yaml

from .usage import UsageError


class _Loader(yaml.SafeLoader):
    """Also reads `1e-4` as a number, which YAML 1.1 does not."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")


def read_config(path: str) -> dict[str, tuple[object, str]]:
    """Each option's value and place. It stays text, as a flag's is, or `save_strategy: no` would be a boolean."""
    if not Path(path).expanduser().is_file():
        raise UsageError(f"There is no config file {path}.")
    try:
        loader = _Loader(Path(path).expanduser().read_bytes())
        root = loader.get_single_node()
        if root is not None and not isinstance(root, yaml.MappingNode):
            raise UsageError(f"{path} must hold lines of `option: value`.")
        entries: dict[str, tuple[object, str]] = {}
        for key, value in [] if root is None else root.value:
            name, place = str(key.value).replace("-", "_"), f"{path}, line {key.start_mark.line + 1}"
            if name in entries:
                raise UsageError(f"{place}: {name} is set a second time.")
            entries[name] = (_as_given(loader, value), place)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{path}{line}: this is not valid YAML: {error.problem}.") from None
    except yaml.YAMLError:
        raise UsageError(f"{path} is not text in UTF-8 or UTF-16.") from None
    return entries


def _as_given(loader: _Loader, node: yaml.Node) -> object:
    if isinstance(node, yaml.SequenceNode):
        return [_as_given(loader, item) for item in node.value]
    is_text = isinstance(node, yaml.ScalarNode) and node.tag.startswith("tag:yaml.org,2002:")
    is_text = is_text and not node.tag.endswith(":null") and "python" not in node.tag
    return node.value if is_text else loader.construct_object(node, deep=True)
