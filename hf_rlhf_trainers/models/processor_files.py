"""A multimodal model's processor, carried as its files, so that no image or audio library is needed."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from transformers import PreTrainedTokenizerBase, ProcessorMixin

from ..checkpoints.folder import SavedFolder
from ..checkpoints.names import PROCESSOR_NAMES, PROCESSOR_TEMPLATE_NAMES

ProcessorFiles = Mapping[str, Mapping[str, object]]


def with_processor_template(tokenizer: PreTrainedTokenizerBase, saved: SavedFolder) -> PreTrainedTokenizerBase:
    """Give a tokenizer without a chat template the one that the processor in `saved` has, if any."""
    if tokenizer.chat_template is None:
        templates = (saved.json(name).get("chat_template") for name in PROCESSOR_TEMPLATE_NAMES)
        tokenizer.chat_template = next(filter(None, templates), None)
    return tokenizer


def share_template(processor: object) -> None:
    """The same for the tokenizer inside a live processor."""
    if isinstance(processor, ProcessorMixin) and getattr(processor, "tokenizer", None) is not None:
        processor.tokenizer.chat_template = processor.tokenizer.chat_template or processor.chat_template


def read_processor(saved: SavedFolder) -> ProcessorFiles:
    """The content of each of a processor's files."""
    with suppress(OSError):  # A live model's name may lead nowhere.
        return {name: content for name in PROCESSOR_NAMES if (content := saved.json(name))}
    return {}


def without_template(files: ProcessorFiles) -> ProcessorFiles:
    """The processor with its tokenizer's chat template."""
    rest = {name: {key: content[key] for key in content if key != "chat_template"} for name, content in files.items()}
    return {name: content for name, content in rest.items() if content}


def write_processor(files: ProcessorFiles, folder: Path) -> None:
    """Write what `read_processor` gave."""
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
