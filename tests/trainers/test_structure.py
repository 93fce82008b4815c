"""The rules that keep the trainers readable."""

import ast
import inspect
from pathlib import Path

import pytest
import transformers

import hf_rlhf_trainers as ours

from .. import launching

NAMES = ("SFT", "Reward", "DPO", "KTO", "GRPO", "PPO", "ILQL", "Distillation")
METHODS = [getattr(ours, f"{name}Trainer") for name in NAMES]
SUBCLASSES = [*METHODS, ours.PreferenceTrainer, ours.OnlineTrainer]
COMPONENTS = Path(ours.__file__).parent / "trainers" / "components"


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


@pytest.mark.parametrize("trainer_class", METHODS)
def test_a_trainer_has_one_line_of_at_most_three_of_our_classes_above_it(trainer_class):
    above = [each for each in trainer_class.__mro__[1:] if each.__module__.startswith(ours.__name__)]
    assert len(above) <= 3
    assert all(issubclass(each, ours.BaseTrainer) for each in above)


@pytest.mark.parametrize("trainer_class", SUBCLASSES)
def test_a_trainer_neither_overrides_nor_uses_a_private_name_from_above(trainer_class):
    nodes = list(ast.walk(ast.parse(inspect.getsource(trainer_class))))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute) and is_private(node.attr)]
    defined = set(filter(is_private, vars(trainer_class)))
    assert not [name for name in defined if hasattr(super(trainer_class, trainer_class), name)]
    own = defined | {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    assert {node.attr for node in attributes} <= own


def test_the_private_hooks_that_are_overridden_are_still_called_by_transformers():
    source, own = map(inspect.getsource, (transformers.Trainer, ours.BaseTrainer))
    hooks = [name for name in filter(is_private, vars(ours.BaseTrainer)) if f"super().{name}" in own]
    assert len(hooks) > 15
    assert [name for name in hooks if f"self.{name}" not in source] == []


@pytest.mark.parametrize("file", sorted(COMPONENTS.glob("*.py")), ids=lambda file: file.stem)
def test_a_component_knows_no_trainer(file):
    nodes = list(ast.walk(ast.parse(file.read_text(encoding="utf-8"))))
    names = {getattr(node, field, "") for node in nodes for field in ("id", "arg", "name", "attr")}
    assert not [name for name in names if name == "trainer" or str(name).endswith("Trainer")]


@pytest.mark.launch
@pytest.mark.exhaustive  # mypy takes a minute to read transformers.
def test_mypy_rejects_what_a_trainer_or_its_arguments_lack():
    Path("script.py").write_text(
        "from hf_rlhf_trainers import DPOTrainer\n"
        "def use(trainer: DPOTrainer) -> None:\n"
        "    trainer.args.beta, trainer.args.learning_rate, trainer.create_optimizer\n"
        "    trainer._no_such_method(1)\n"
        "    trainer.args.no_such_option\n"
    )
    from mypy import api

    config = [
        "--config-file",
        str(launching.ROOT / "pyproject.toml"),
        "--cache-dir",
        str(launching.ROOT / ".mypy_cache"),
    ]
    report, _, _ = api.run([*config, "script.py", str(launching.ROOT / "hf_rlhf_trainers")])
    assert [line.split(":")[1] for line in report.splitlines() if "error:" in line] == ["4", "5"]
