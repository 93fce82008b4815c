"""Mistakes that would otherwise show only after a model has loaded."""

import os
from pathlib import Path
from typing import Any

from transformers.integrations import get_available_reporting_integrations, get_reporting_integration_callbacks
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from ..checkpoints.folder import SavedFolder


def check_model(saved: SavedFolder) -> SavedFolder:
    """Return `saved`, or raise if no model has that name."""
    if saved.is_local:
        if saved.file(CONFIG_NAME, ADAPTER_CONFIG_NAME):
            return saved
        inside = sorted(Path(saved.name).glob("checkpoint-*"), key=lambda folder: (len(folder.name), folder.name))
        hint = f" Its latest checkpoint is {inside[-1]}." if inside else ""
        raise ValueError(f"{saved} holds no model: it has no {CONFIG_NAME} or {ADAPTER_CONFIG_NAME}.{hint}")
    try:
        if saved.file(CONFIG_NAME, ADAPTER_CONFIG_NAME):
            return saved
    except (OSError, ValueError):
        pass
    raise ValueError(
        f"There is no model {saved}: it is no folder, and the Hub has none by that name that you can reach."
    )


def check_output(folder: str) -> None:
    """Raise if nothing can be written into `folder`."""
    existing = next(path for path in (Path(folder).absolute(), *Path(folder).absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise ValueError(f"--output_dir {folder} cannot be written: {existing} is a file, or is read-only.")


def check_reporting(args: Any) -> None:
    """Raise if `report_to` names a library that is unknown or not installed."""
    get_reporting_integration_callbacks(args.report_to)
    if missing := sorted({*args.report_to} - {*get_available_reporting_integrations(), "all", "none"}):
        raise ValueError(f"--report_to {missing[0]} needs that library. Install it with: pip install {missing[0]}")
