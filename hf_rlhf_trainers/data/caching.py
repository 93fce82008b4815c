"""Keys and places in the `datasets` cache."""

import hashlib
import logging
from functools import cache
from pathlib import Path

import datasets
from datasets.fingerprint import Hasher

logger = logging.getLogger(__name__)


@cache
def code_digest() -> str:
    """`datasets` keys its cache on a function's name, so a release that reads data differently must change the key."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


def cache_folder() -> Path:
    """Our own folder in the cache."""
    folder = Path(datasets.config.HF_DATASETS_CACHE, "hf_rlhf_trainers")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def shared_cache_file(*inputs: object) -> str | None:
    """A file that every process with equal `inputs` arrives at. None if they cannot be hashed."""
    try:
        key = Hasher.hash(inputs)
    except Exception as error:  # A user's dataset may hold anything.
        logger.warning(f"The dataset cannot be hashed, so every process tokenises it for itself: {error!r}")
        return None
    return str(cache_folder() / f"{key}.arrow")
