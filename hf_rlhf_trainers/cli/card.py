"""A run's model card."""

import re
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

import yaml

from .. import __version__
from ..checkpoints.folder import SavedFolder
from ..checkpoints.formats import find_ilql_heads
from ..checkpoints.names import BASE_FOLDER
from ..introspection import is_encoder_decoder
from ..models.export import trained_task
from ..models.towers import tower_names
from ..trainers.base import BaseTrainer
from .drafts import replacing
from .settings import Settings

_GENERATED = (b"generated_from_trainer", b"Model Card for Model ID")  # Our tag, and the title of peft's blank card.
_TIMINGS = ("runtime", "per_second", "flos", "epoch", "preparation_time")

_SCORING = """\
from hf_rlhf_trainers import RewardScorer

scorer = RewardScorer.from_pretrained({name!r}{trust})
print(scorer([{example}]))
"""
_GENERATING = """\
{imports}

tokenizer = AutoTokenizer.from_pretrained({name!r}{trust})
model = {loading}
inputs = {inputs}
tokens = model.generate(**inputs.to(model.device), max_new_tokens=32)
print(tokenizer.decode(tokens[0], skip_special_tokens=True))
"""


def card_path(folder: Path) -> Path:
    """Where the card goes: `README.md`, unless someone has written one of their own there."""
    readme = folder / "README.md"
    is_own = readme.is_file() and not any(mark in readme.read_bytes() for mark in _GENERATED)
    return folder / "MODEL_CARD.md" if is_own else readme


def write_card(
    path: Path, settings: Settings, trainer: BaseTrainer, metrics: Mapping[str, float], pictures: Sequence[Path]
) -> None:
    """Write the card: the base model and the data, code that loads the result, its metrics and its settings."""
    saved, given = SavedFolder(path.parent), settings.shareable
    name = trainer.hub_model_id or trainer.args.output_dir
    header = {
        "library_name": "peft" if saved.adapter_config else "transformers",
        **({} if Path(given["model"]).exists() else {"base_model": given["model"]}),
        "tags": ["generated_from_trainer", "hf-rlhf-trainers", settings.command],
    }
    results = [f"| {_code(key)} | {value:.4g} |" for key, value in metrics.items() if not key.endswith(_TIMINGS)]
    libraries = ", ".join(f"{each} {version(each)}" for each in ("transformers", "torch", "peft", "accelerate"))
    sources = given["train_data"] if isinstance(given["train_data"], list) else [given["train_data"]]
    data = ", ".join(_code(str(each["path"] if isinstance(each, dict) else each)) for each in sources)
    parts = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        f"# {_code(path.parent.resolve().name)}",
        f"{_code(given['model'])}, trained with `hf-rlhf {settings.command}` on {data} for "
        f"{trainer.state.global_step:,} steps.",
        "## Loading",
        _block("python", _snippet(name, saved, trainer, bool(given.get("trust_remote_code")))),
        "## Results",
        "\n".join(["| Metric | Value |", "| --- | --- |", *results]),
        *(f"![{picture.stem.replace('_', ' ')}]({picture.name})" for picture in pictures),
        "## Settings",
        _block("yaml", yaml.safe_dump(given, sort_keys=False, allow_unicode=True)),
        f"`run_config.yaml` also lists the defaults. Trained with hf-rlhf-trainers {__version__}, {libraries}.",
    ]
    with replacing(path) as draft:
        draft.write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _snippet(name: str, saved: SavedFolder, trainer: BaseTrainer, trusts_code: bool) -> str:
    """Code that opens the model with the most standard class that gives what was trained."""
    is_chat = getattr(trainer.processing_class, "chat_template", None) is not None
    trust = ", trust_remote_code=True" * trusts_code
    if trained_task(saved) == "reward":
        chat = '[{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello!"}]'
        return _SCORING.format(name=name, trust=trust, example='"A prompt, and its answer."' + f", {chat}" * is_chat)

    kind = "Seq2SeqLM" if is_encoder_decoder(trainer.model) else "CausalLM"
    if find_ilql_heads(saved) is not None:
        library, model_class = "hf_rlhf_trainers", f"AutoModelFor{kind}WithILQLHeads"
    elif saved.metadata.base_model or saved.metadata.quantization:  # No stock class knows of these.
        library, model_class = "hf_rlhf_trainers", f"AutoModelFor{kind}WithValueHead"
    elif tower_names(trainer.model):  # The classes below would open the text-only one, where there is one.
        library, model_class = "transformers", "AutoModelForMultimodalLM"
    elif saved.adapter_config:
        library, model_class = "peft", f"AutoPeftModelFor{kind}"
    else:
        library, model_class = "transformers", f"AutoModelFor{kind}"
    imports = f"from {library} import {model_class}"
    imports += ", AutoTokenizer" if library == "transformers" else "\nfrom transformers import AutoTokenizer"
    if model_class.endswith("ValueHead"):
        imports += "\n\n# This class restores the base as it was in training. `hf-rlhf export` makes a plain model."
    loading = f"{model_class}.from_pretrained({name!r}{trust})"
    if saved.adapter_config and library == "transformers":
        place = "".join(f", {key}={value!r}" for key, value in (saved.metadata.base_place or {}).items())
        base = saved.adapter_config["base_model_name_or_path"] or f"{name}/{BASE_FOLDER}"
        imports = f"from peft import PeftModel\n{imports}"
        loading = f"PeftModel.from_pretrained({model_class}.from_pretrained({base!r}{place}{trust}), {name!r})"
    inputs = 'tokenizer("Hello", return_tensors="pt")'
    if is_chat:
        inputs = 'tokenizer.apply_chat_template(\n    [{"role": "user", "content": "Hello"}], '
        inputs += 'add_generation_prompt=True, return_tensors="pt"\n)'
    return _GENERATING.format(imports=imports, name=name, trust=trust, loading=loading, inputs=inputs)


def _code(text: str) -> str:
    """`text` as a code span, in which Markdown and HTML mean nothing."""
    ticks, text = _fence(text, 1), " ".join(text.split())
    return f"`{text}`" if ticks == "`" else f"{ticks} {text} {ticks}"


def _block(language: str, text: str) -> str:
    return f"{_fence(text, 3)}{language}\n{text}{_fence(text, 3)}"


def _fence(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])
