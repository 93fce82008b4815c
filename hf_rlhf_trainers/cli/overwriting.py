"""`--overwrite_output_dir`: which of a folder's files an earlier run wrote, and deleting those alone."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from transformers.utils import ADAPTER_CONFIG_NAME

from ..checkpoints import names
from ..checkpoints.atomic import STAGING, holds_weights
from ..checkpoints.folder import SavedFolder
from ..data.sources import matching_paths
from ..errors import naming_failed_write

_CHECKPOINT = re.compile(rf"checkpoint-\d+|_unfinished(\.\d+)?|_deleting|{STAGING.pattern}")
_RESULT = re.compile(
    r"(train|eval|all)_results\.json|trainer_state\.json|run_record\.json|generated_predictions(_.+)?\.jsonl"
    r"|_?completions\.jsonl|\.?(curves|scores|score_by_length)\.png"
)
_MODEL = re.compile(
    r"(generation_|tokenizer_)?config\.json|(tokenizer|vocab|added_tokens|special_tokens_map)\.json|vocab\.txt"
    r"|merges\.txt|(tokenizer|spiece)\.model|chat_template\.jinja|additional_chat_templates|training_args\.(bin|json)"
)
# Another option's value may be the folder's name by chance, as in `--loss_type ipo --output_dir ipo`.
_READ_FOLDERS = ("model", "data", "reward_funcs", "init_kwargs", "resume_from_checkpoint")


def earlier_files(folder: Path, config_name: str, card: Path, settings: Mapping[str, object]) -> list[Path]:
    """What an earlier run wrote into `folder`. Raises if the new run, which has these `settings`, reads any of it."""
    is_saved, has_run = (folder / names.METADATA_NAME).is_file(), (folder / config_name).is_file()
    files = sorted(folder.glob("*"))
    found = [file for file in files if _CHECKPOINT.fullmatch(file.name) and file.is_dir()]
    foreign = [file for file in files if not is_saved and holds_weights(file.name)]
    foreign += [each for each in found if not has_run and _is_foreign_checkpoint(each)]
    if foreign:
        raise ValueError(
            f"{foreign[0]} was not saved by hf-rlhf, so --overwrite_output_dir leaves it alone. Move it, or choose "
            "another --output_dir."
        )
    found += [file for file in files if (has_run or is_saved) and (_RESULT.fullmatch(file.name) or file == card)]
    found += [file for file in files if is_saved and _is_of_the_model(file)]
    for option, path in _paths(settings):
        is_read = is_saved and path == folder.resolve() and option.endswith(_READ_FOLDERS)
        if is_read or any(path.is_relative_to(file.resolve()) for file in found):
            raise ValueError(
                f"--overwrite_output_dir would delete {path}, which this run reads as --{option}. Copy it elsewhere, "
                "or choose another --output_dir."
            )
    # It goes last, since it is how a second attempt would know the model's other files.
    return [*found, *[folder / names.METADATA_NAME] * is_saved]


def delete(files: list[Path]) -> None:
    """Delete these files and folders. Of a link, only the link goes."""
    for file in files:
        with naming_failed_write(file):
            if file.is_dir() and not file.is_symlink():
                shutil.rmtree(file)
            else:
                file.unlink(missing_ok=True)


def _is_foreign_checkpoint(folder: Path) -> bool:
    held = {file.name for file in folder.iterdir()} if folder.name.startswith("checkpoint") else set()
    return bool(held) and held.isdisjoint((names.METADATA_NAME, names.ARGUMENTS_NAME))


def _is_of_the_model(file: Path) -> bool:
    if file.name == names.CRITIC_FOLDER:
        return (file / names.METADATA_NAME).is_file()
    if file.name == names.BASE_FOLDER:  # Only an adapter that names no base has its base there.
        config = file.with_name(ADAPTER_CONFIG_NAME)
        return config.is_file() and bool(re.search(rb'"base_model_name_or_path": (null|"")', config.read_bytes()))
    return holds_weights(file.name) or bool(_MODEL.fullmatch(file.name)) or file.name in names.PROCESSOR_NAMES


def _paths(settings: Mapping[str, object]) -> Iterator[tuple[str, Path]]:
    """Each existing file or folder that an option names, at any depth of its value, and the base of such a model."""

    def texts(value: object) -> Iterator[str]:
        if isinstance(value, str):
            yield value
        elif isinstance(value, Mapping | list):
            for each in value.values() if isinstance(value, Mapping) else value:
                yield from texts(each)

    for option, value in settings.items():
        for text in texts(value) if option not in ("output_dir", "run_name", "vllm_weights_dir") else ():
            for name in matching_paths(text) if option.endswith("_data") else [text]:
                yield from ((option, path) for path in _with_bases(name))


def _with_bases(name: str | None) -> list[Path]:
    """The path, if it exists. An adapter or a partial save is of no use without its base, so that is read too."""
    paths: list[Path] = []
    while name and os.path.exists(name := os.path.expanduser(name)):  # noqa: PTH110, PTH111  Any text is safe.
        if (path := Path(name).resolve()) in paths:
            break
        paths.append(path)
        if path.is_dir():
            saved = SavedFolder(path)
            name = saved.adapter_config.get("base_model_name_or_path") or saved.metadata.base_model
    return paths
