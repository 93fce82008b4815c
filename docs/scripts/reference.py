"""Writes docs/options.md and docs/api.md from the help of each option and the docstring of each public name.

Nothing that transformers or TRL wrote goes into them, so they are the same whichever releases are installed.
"""

import argparse
import ast
import inspect
import re
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import Field, fields
from operator import attrgetter
from pathlib import Path
from unittest.mock import patch

import hf_rlhf_trainers
import hf_rlhf_trainers.metrics.text
import hf_rlhf_trainers.trl
from hf_rlhf_trainers import cli

DOCS = Path(__file__).parents[1]
NOTICE = "<!-- `make docs` writes this page. To change it, edit the help or the docstring in the code. -->"

ARGUMENTS = ("Base", "SFT", "Reward", "DPO", "KTO", "Online", "GRPO", "PPO", "Distillation", "ILQL")
# The sections of the API page. Each name comes with the methods and properties that are meant for users.
API = {
    "Trainers": {
        "SFTTrainer": "evaluate predict",
        "RewardTrainer": "measure_rewards",
        "DPOTrainer": "",
        "KTOTrainer": "",
        "GRPOTrainer": "",
        "PPOTrainer": "",
        "DistillationTrainer": "",
        "ILQLTrainer": "",
    },
    "Base classes": {
        "BaseTrainer": "train predict save_predictions save_model compute_path loss denominators configure_method "
        "finish_setup start_training reference_logprobs training_metrics summarize prediction_row",
        "PreferenceTrainer": "scored_tokens implicit_rewards",
        "OnlineTrainer": "advantages values sample method_state load_method_state",
    },
    "Scoring and evaluation": {
        "RewardScorer": "from_pretrained __call__ rank score_ids rate_ids attribute_weights",
        "evaluate_rewards": "",
        "RewardReport": "save",
        "accuracy_reward": "",
        "metrics.text.Rouge": "",
        "metrics.text.Bleu": "",
    },
    "Data": {"check_data": "", "DataReport": "ok", "DataError": "", "SFTDataCollator": "", "PairwiseDataCollator": ""},
    "Models": {
        "RewardModel": "from_pretrained from_backbone forward save_pretrained",
        "CriticModel": "forward",
        "AutoModelForCausalLMWithValueHead": "from_pretrained from_config forward forward_hydra generate",
        "AutoModelForSeq2SeqLMWithValueHead": "",
        "AutoModelForCausalLMWithILQLHeads": "from_pretrained forward generate",
        "AutoModelForSeq2SeqLMWithILQLHeads": "",
        "ValueHead": "forward",
    },
    "Inputs and outputs of a loss": {
        "Loss": "",
        "TokenBatch": "input_ids labels attention_mask loss_mask target_counts",
        "TokenOutputs": "",
        "PreferenceBatch": "pair columns margin comparison_counts",
        "PreferenceOutputs": "",
    },
    "Rollouts": {
        "Rollout": "",
        "Advantages": "",
        "RolloutBatch": "counted corrected",
        "RolloutShape": "is_on_policy",
        "RolloutEngine": "generate sync_weights sleep",
        "RolloutRequest": "",
        "Trajectory": "",
    },
    "Trainers with the interface of TRL": {
        f"trl.{method}Trainer": "" for method in ("SFT", "Reward", "DPO", "KTO", "GRPO", "RLOO", "Distillation")
    },
}

OPTIONS_INTRODUCTION = """\
# Options

Each trainer has an arguments class that adds its options to those of `transformers.TrainingArguments`. An option has
the same name in Python, as a flag and in a YAML file: `GRPOArguments(num_generations=4)`, `--num_generations 4` and
`num_generations: 4`. If you pass a plain `TrainingArguments`, every option on this page has its default.

The [commands](#commands) have a few more options, which name the model and the data."""

API_INTRODUCTION = """\
# API

Import these names from `hf_rlhf_trainers`, as in `from hf_rlhf_trainers import RewardScorer`. A name with a dot is in
a submodule, as in `from hf_rlhf_trainers.trl import DPOTrainer`. That submodule also exports each trainer's config,
such as `DPOConfig`, which is the class from TRL itself.

The arguments classes, such as `GRPOArguments`, are described under [Options](options.md).

Square brackets give the shape of a tensor, as in [rows, tokens]. The dimensions have these names:

- `examples` counts the dataset rows in a batch, and `K` is the largest number of responses in one of them.
- `rows` counts the sequences that the model runs on. A pair is one example and two rows.
- `comparisons` counts the pairs of a better and a worse response. An example with three ranked responses has three.
- `episodes` counts sampled completions.
- `width` is the padded length of a row, and `tokens` counts only the tokens that have a loss.

If a chat template rewrites earlier turns, one conversation is split into several rows, which are called
[branches](chat-templates.md)."""


def pages() -> dict[Path, str]:
    """The text that each of the two pages should have."""
    blocks = {"options.md": options_page(), "api.md": api_page()}
    return {DOCS / name: "\n\n".join(filter(None, [NOTICE, *each])) + "\n" for name, each in blocks.items()}


def options_page() -> Iterator[str]:
    """Each arguments class with the fields that it adds, then each command with the flags that it adds."""
    classes = [getattr(hf_rlhf_trainers, f"{kind}Arguments") for kind in ARGUMENTS]
    described: dict[tuple[str, str], str] = {}  # An option's name and help, and a link to where they stand.
    yield OPTIONS_INTRODUCTION
    for each in classes:
        annotations = inspect.get_annotations(each)  # Not `field.type`, which `HfArgumentParser` overwrites.
        own = [field for field in fields(each) if field.name in annotations]
        described |= {(field.name, flag_help(field)): link(each.__name__) for field in own}
        parents = [link(parent.__name__) for parent in each.__mro__[1:] if parent in classes]
        yield from (f"## {each.__name__}", *docstring(each))
        yield f"It also has the options of {' and '.join(parents)}." if parents else ""
        yield "\n".join(field_item(field, annotations[field.name]) for field in own)
    yield "## Commands"
    for command in cli._COMMANDS:
        yield from command_section(command, classes, described)


def field_item(field: Field, annotation: object) -> str:
    """A dataclass field as a list item."""
    kind = annotation.__name__ if type(annotation) is type else str(annotation)
    kind = kind.removesuffix(" | None").replace(" | ", " or ")
    choices = ", ".join(f"`{each}`" for each in field.metadata.get("choices", ()))
    text = with_code(field.metadata["help"]) + f" Choices: {choices}." * bool(choices)
    return item(
        f"**`{field.name}`** ({kind}, default `{field.default!r}`): {text}".replace("`'", '`"').replace("'`", '"`')
    )


def flag_help(field: Field) -> str:
    """The help of a field without percent signs, which argparse doubles."""
    return field.metadata.get("help", "").replace("%", "")


def command_section(command: str, classes: list[type], described: dict[tuple[str, str], str]) -> Iterator[str]:
    """A command's flags. Those that are `described` further up are only named, and the others are added to it."""
    title, parser = f"hf-rlhf {command}", parser_of(command)
    actions = [each for each in parser._actions if each.help != argparse.SUPPRESS and each.dest != "help"]
    names = {each.dest for each in actions}
    taken = [each for each in classes if all(field.name in names for field in fields(each) if field.init)]
    arguments = max(taken, key=lambda each: len(fields(each)), default=None)
    inherited = {(field.name, flag_help(field)) for field in fields(arguments)} if arguments else set()
    items, repeated = [], defaultdict(list)
    for action in actions:
        text = (action.help or "").replace("%", "")
        flag = f"`{action.option_strings[0] if action.option_strings else action.dest}`"
        same = [key for key in (*inherited, *described) if key[0] == action.dest and text.startswith(key[1])]
        if not same:
            described[action.dest, text] = link(title)
            items.append(flag_item(flag, action))
        elif same[0] not in inherited:
            repeated[described[same[0]]].append(flag)
    yield from (f"### {title}", wrapped(with_code(parser.description or "")))
    yield f"```text\n{parser.usage % {'prog': title}}\n```" if parser.usage else ""
    yield "\n".join(items)
    for place, flags in repeated.items():
        yield wrapped(f"Described under {place}: {', '.join(flags)}.")
    yield f"It also takes `--output_dir` and every other option of {link(arguments.__name__)}." if arguments else ""


def parser_of(command: str) -> argparse.ArgumentParser:
    """The parser that would print the command's help."""
    with patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help, suppress(SystemExit):
        cli.main([command, "--help"])
    return print_help.call_args.args[0]


def flag_item(flag: str, action: argparse.Action) -> str:
    """A flag as a list item."""
    if not action.help:
        raise ValueError(f"{flag} has no help.")
    text = with_code(action.help.replace("%%", "%"))
    text = text[0].upper() + text[1:] + "." * (text[-1] != "." and not text.rpartition(" (")[0].endswith("."))
    choices = ", ".join(f"`{each}`" for each in action.choices or ())
    return item(f"**{flag}**{' (required)' * action.required}: {text}" + f" Choices: {choices}." * bool(choices))


def api_page() -> Iterator[str]:
    """Each public name with its signature and docstring, and the same for its chosen members."""
    yield API_INTRODUCTION
    for title, names in API.items():
        yield f"## {title}"
        for name, members in names.items():
            public = attrgetter(name)(hf_rlhf_trainers)
            yield from (f"### {name}", signature(public.__name__, public), *docstring(public))
            for member in members.split():
                found = inspect.getattr_static(public, member)
                is_property = isinstance(found, property) or hasattr(found, "attrname")  # The latter is a cached one.
                yield f"#### {name}.{member}"
                yield "" if is_property else signature(member, getattr(public, member))
                yield from docstring(found if is_property else getattr(public, member))


def signature(name: str, function: Callable[..., object]) -> str:
    """How it is called. The docstring says what each parameter takes, since the annotations use internal names."""
    if isinstance(function, type) and issubclass(function, Exception | dict):
        return ""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self" and each.name[0] != "_"]
    returns = None if isinstance(function, type) else source_of(function).returns
    result = f" -> {ast.unparse(returns)}" if returns and ast.unparse(returns) not in ("None", "Any") else ""
    text = f"{name}{inspect.Signature(bare)}{result}".replace("'", '"')
    text = textwrap.fill(text, 88, subsequent_indent="    ", break_long_words=False)
    return f"```py\n{text}\n```"  # Not `python`, which would make the tests run it.


def source_of(function: Callable[..., object]) -> ast.FunctionDef:
    """A function's definition as it is written."""
    return ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]


def docstring(owner: object) -> Iterator[str]:
    """The paragraphs of a docstring. A section such as `Args:` becomes a list."""
    if not owner.__doc__:
        raise ValueError(f"{owner} has no docstring.")
    for paragraph in inspect.cleandoc(owner.__doc__).split("\n\n"):
        title, _, body = paragraph.partition(":\n")
        if title in ("Args", "Attributes", "Raises", "Returns") and re.match(r" +\S+: ", body):
            entries = [each.split(": ", 1) for each in re.split(r"\n(?=\S)", textwrap.dedent(body))]
            yield f"{title.replace('Args', 'Arguments')}:"
            yield "\n".join(item(f"**`{name}`**: {linked(text, owner)}") for name, text in entries)
        elif paragraph.startswith(">>> "):
            yield f"```pycon\n{paragraph}\n```"
        else:
            yield wrapped(linked(paragraph, owner))


def linked(text: str, owner: object) -> str:
    """Text from the docstring of `owner`, in which the other public names are links."""
    places = {name: link(name, "api.md") for names in API.values() for name in names}
    places |= {f"{kind}Arguments": link(f"{kind}Arguments", "options.md") for kind in ARGUMENTS}
    places.pop(getattr(owner, "__name__", ""), None)
    return re.sub(r"`([^`]*)`", lambda found: places.get(found[1], found[0]), escaped(text))


def link(heading: str, page: str = "") -> str:
    """A link to a heading, by default on the same page."""
    return f"[`{heading}`]({page}#{heading.lower().replace(' ', '-')})"


def with_code(text: str) -> str:
    """Help is plain text for a terminal. Here its flags and identifiers are set as code."""
    word = r"`[^`]*`|(?<![\w-])(?:--\w+|[\w./]*\w[_=][\w./=,-]*\w)"
    return escaped(re.sub(word, lambda found: f"`{found[0].strip('`')}`", text))


def escaped(text: str) -> str:
    """Keep Markdown from reading `*` and `<` outside code."""
    return re.sub(r"`[^`]*`|[*<]", lambda found: {"*": r"\*", "<": "&lt;"}.get(found[0], found[0]), text)


def wrapped(text: str, indent: str = "") -> str:
    """A paragraph in lines of at most 120 characters."""
    text = re.sub(r" (?=([-+#>]+|\d+\.)( |$))", "\0", " ".join(text.split()))  # These would start a block of their own.
    lines = textwrap.fill(text, 120, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
    return lines.replace("\0", " ")


def item(text: str) -> str:
    """A list item."""
    return wrapped(f"- {text}", indent="  ")


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
