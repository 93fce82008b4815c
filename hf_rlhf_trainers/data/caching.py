"""Keys and places in the `datasets` cache."""

import hashlib
import logging
from functools import cache
from importlib.metadata import version
from pathlib import Path

import datasets
from datasets.fingerprint import Hasher
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

logger = logging.getLogger(__name__)


@cache
def code_digest() -> str:
    """`datasets` keys its cache on a function's name, so a release that reads data differently must change the key."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


def content_key(path: Path, *settings: object) -> str:
    """A key from a file's content, which can change without its size or time changing."""
    with path.open("rb") as file:
        content = hashlib.file_digest(file, "sha256").hexdigest()
    return hashlib.sha256(ascii((code_digest(), content, *settings)).encode()).hexdigest()[:32]


def cache_folder() -> Path:
    """Our own folder in the cache."""
    folder = Path(datasets.config.HF_DATASETS_CACHE, "hf_rlhf_trainers")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def fingerprint(tokenizer: PreTrainedTokenizerBase | None, *inputs: object) -> str | None:
    """A key that every process with an equal tokenizer and equal `inputs` arrives at. None if they cannot be hashed."""
    described: object = tokenizer
    if type(tokenizer).__module__.startswith("transformers.") and isinstance(tokenizer, PreTrainedTokenizerFast):
        # Pickling a tokenizer takes as long as tokenising thousands of rows.
        settings = (tokenizer.chat_template, tokenizer.special_tokens_map, tokenizer.split_special_tokens)
        described = (version("transformers"), type(tokenizer), tokenizer.backend_tokenizer.to_str(), settings)
    try:
        return Hasher.hash((code_digest(), described, *inputs))
    except Exception as error:  # A user's dataset may hold anything.
        logger.warning(
            "The dataset cannot be hashed, so its tokens are not cached, and every process and run tokenises it "
            f"again: {error!r}"
        )
        return None
