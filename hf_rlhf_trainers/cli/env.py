"""`hf-rlhf env`. Versions come from the packages' metadata, so the report also works when a package is broken."""

import os
import platform
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path

from .. import __version__
from ..data.errors import printable
from .usage import Parser

_REQUIRED = (
    *("torch", "transformers", "accelerate", "datasets", "peft", "evaluate", "chardet", "filelock", "huggingface-hub"),
    *("numpy", "openpyxl", "pyarrow", "pyyaml", "regex", "rouge-score", "sacrebleu", "safetensors", "tokenizers"),
    "tqdm",
)
_OPTIONAL = (
    *("bitsandbytes", "deepspeed", "flash-attn", "flash-linear-attention", "kernels", "liger-kernel", "math-verify"),
    *("matplotlib", "tensorboard", "triton", "trl", "vllm"),
)
# The settings whose text is shown. Any other text in accelerate's config may be an address, a path or a secret.
_PUBLIC_SETTING = re.compile(
    r"compute_environment|distributed_type|mixed_precision|downcast_bf16|gpu_ids|rdzv_backend|main_training_function"
    r"|gradient_accumulation_steps|gradient_clipping|offload_\w+_device|dynamo_(backend|mode)"
    r"|fsdp_\w+_(policy|prefetch|strategy|type|forward|wrap)|parallelism_config_\w+_(backend|strategy)"
)


def run(command: str, description: str, flags: Sequence[str]) -> int:
    """Print what a bug report needs, as a Markdown list."""
    Parser(f"hf-rlhf {command}", description=description).parse_args(flags)
    sections: dict[str, Callable[[], Mapping[str, object]]] = {
        "System": _system,
        "Dependencies": lambda: {name: _version(name) for name in _REQUIRED},
        "Optional packages": lambda: {name: _version(name) for name in _OPTIONAL},
        "Devices": _devices,
        "accelerate config": _accelerate_config,
    }
    for title, read in sections.items():
        try:
            facts = read()
        except Exception as error:  # A broken installation is what the report is for.
            facts = {"error": f"{type(error).__name__}: {error}"}
        lines = (f"  - {name}: {value}" for name, value in facts.items())
        print(printable("\n".join([f"- {title}", *lines])), flush=True)
    return 0


def _system() -> dict[str, object]:
    return {"hf-rlhf-trainers": __version__, "Python": platform.python_version(), "Platform": platform.platform()}


def _version(package: str) -> str:
    try:
        return metadata.version(package) or "unknown"
    except metadata.PackageNotFoundError:
        return "not installed"
    except (KeyError, OSError, ValueError):  # Its metadata is damaged.
        return "unknown"


def _devices() -> dict[str, object]:
    import torch

    facts: dict[str, object] = {"CPU": f"{os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}"}
    if not torch.cuda.is_available():
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if accelerator is None:
            return facts | {"GPU": "none", "bf16": "on the CPU only, with use_cpu"}
        return facts | {"GPU": f"{torch.accelerator.device_count()} x {accelerator.type}", "bf16": "unknown"}
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        facts[f"GPU {index}"] = f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, capability {gpu.major}.{gpu.minor}"
    facts["ROCm" if torch.version.hip else "CUDA"] = torch.version.hip or torch.version.cuda
    return facts | {"bf16": "yes" if torch.cuda.is_bf16_supported(including_emulation=False) else "no"}


def _accelerate_config() -> dict[str, object]:
    """The file that `accelerate launch` reads when it is given none."""
    import yaml

    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    if not (file := Path(home, "accelerate", "default_config.yaml").expanduser()).is_file():
        return {file.name: "not found"}
    try:
        settings = yaml.safe_load(file.read_bytes())
    except yaml.YAMLError:  # Its message would quote the file.
        settings = None
    return dict(_public(settings)) if isinstance(settings, dict) else {file.name: "not a valid config"}


def _public(settings: Mapping[object, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _public(value, f"{prefix}{name}.")
        else:
            is_shown = isinstance(value, int | float | None) or _PUBLIC_SETTING.fullmatch(str(name))
            yield f"{prefix}{name}", value if is_shown else "(hidden)"
