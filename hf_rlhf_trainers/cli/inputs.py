"""The options that a command has besides its trainer's arguments."""

import re
import runpy
import sys
from collections.abc import Callable
from dataclasses import MISSING, dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from ..checkpoints.folder import SavedFolder
from ..data.fields import MAX_RESPONSES
from ..models.options import Loading, Tuning
from ..trainers.arguments import OnlineArguments, option
from .preflight import check_model

_DATA = "Files, folders, patterns or Hub names. A source may also be a mapping of path, weight, max_rows and columns."
_LOADING = ("load_in_4bit", "load_in_8bit", "dtype", "attn_implementation", "revision", "trust_remote_code")


@dataclass(kw_only=True)
class ModelInputs:
    """A model, and how it is loaded."""

    model: str = option(MISSING, "A model's name or folder.")
    load_in_4bit: bool = option(False, "Quantise the frozen weights to NF4. With LoRA, that is QLoRA.")
    load_in_8bit: bool = option(False, "Quantise them with LLM.int8().")
    dtype: str | None = option(
        None,
        "The weights' type. By default float32, and bfloat16 for a frozen base on a GPU.",
        choices=("float32", "bfloat16", "float16", "auto"),
    )
    attn_implementation: str | None = option(None, "The model's own attention, such as sdpa or flash_attention_2.")
    revision: str | None = option(None, "The model's branch, tag or commit on the Hub.")
    trust_remote_code: bool = option(False, "Run the code in the model's repository.")

    def loading_options(self, model_init_kwargs: dict[str, object] | None) -> dict[str, object]:
        """`model_init_kwargs` with these options, which override it."""
        return (model_init_kwargs or {}) | {name: value for name in _LOADING if (value := getattr(self, name))}

    def saved(self, loading_options: dict[str, object]) -> SavedFolder:
        """The model's files. Raises if there are none."""
        return check_model(Loading.parse(loading_options).folder(self.model))


def _online(name: str) -> Any:
    """The online trainers' option of this name."""
    field = OnlineArguments.__dataclass_fields__[name]
    return option(field.default, field.metadata["help"], choices=field.metadata.get("choices", ()))


@dataclass(kw_only=True)
class EngineInputs(ModelInputs):
    """The choice of a rollout engine, for a command that has no online trainer."""

    rollout_engine: str | None = option(None, "A RolloutEngine of your own, as module:Class or file.py:Class.")
    per_device_rollout_batch_size: int | None = option(
        None, "How many answers a process samples at a time. By default 32, or all those of one prompt."
    )
    use_transformers_continuous_batching: bool | None = _online("use_transformers_continuous_batching")
    use_vllm: bool = _online("use_vllm")
    vllm_mode: str = _online("vllm_mode")
    vllm_gpu_memory_utilization: float = _online("vllm_gpu_memory_utilization")
    vllm_enable_sleep_mode: bool = _online("vllm_enable_sleep_mode")
    vllm_max_model_length: int | None = _online("vllm_max_model_length")
    vllm_engine_kwargs: dict | str | None = _online("vllm_engine_kwargs")  # noqa: RUF009
    vllm_server_base_url: str | None = _online("vllm_server_base_url")
    vllm_server_host: str = _online("vllm_server_host")
    vllm_server_port: int = _online("vllm_server_port")
    vllm_server_timeout: float = _online("vllm_server_timeout")
    vllm_weights_dir: str | None = _online("vllm_weights_dir")
    vllm_max_logprob_gap: float | None = _online("vllm_max_logprob_gap")


@dataclass(kw_only=True)
class PredictInputs(EngineInputs):
    """What `predict` takes."""

    data: str | dict | list[str | dict] = option(MISSING, f"Prompts, with or without reference answers. {_DATA}")
    num_return_sequences: int = option(1, "How many answers are sampled for each prompt, which is computed once.")
    do_sample: bool | None = option(None, "Sample instead of taking the likeliest token. By default as the model says.")
    temperature: float | None = option(None, "What logits are divided by in sampling.")
    top_p: float | None = option(None, "Sample from the likeliest tokens that have this much probability.")
    top_k: int | None = option(None, "Sample from this many likeliest tokens.")
    min_p: float | None = _online("min_p")
    repetition_penalty: float | None = option(None, "Above 1, tokens that have appeared become less likely.")
    stop_strings: list[str] | None = _online("stop_strings")  # noqa: RUF009

    def __post_init__(self) -> None:
        if self._sampling and self.do_sample is False:
            raise ValueError(f"--{min(self._sampling)} is for sampling, which --do_sample false switches off.")
        if self.num_return_sequences > 1 and self.do_sample is False:
            raise ValueError("With --do_sample false, all of --num_return_sequences would be the same answer.")
        if not 1 <= self.num_return_sequences <= MAX_RESPONSES:
            raise ValueError(f"--num_return_sequences must be from 1 to {MAX_RESPONSES:,}.")
        if any(value <= 0 for value in (self.temperature, self.top_p, self.repetition_penalty) if value is not None):
            raise ValueError("--temperature, --top_p and --repetition_penalty must be above 0. See --do_sample false.")
        if (self.top_k or 0) < 0 or (self.top_p or 0) > 1:
            raise ValueError("--top_k must not be negative, and --top_p must be at most 1.")

    @property
    def uses_engine(self) -> bool:
        """Whether a rollout engine writes the answers, and not the trainer's call of `generate`."""
        is_named = self.rollout_engine or self.use_vllm or self.use_transformers_continuous_batching
        is_implied = self.num_return_sequences > 1 or self.stop_strings or self.per_device_rollout_batch_size
        return bool(is_named or is_implied)

    @property
    def generation_options(self) -> dict[str, Any]:
        """Those that are set, for `generate`. An option of sampling implies `do_sample`, as do several answers."""
        do_sample = True if self._sampling or self.num_return_sequences > 1 else self.do_sample
        others = {"do_sample": do_sample, "repetition_penalty": self.repetition_penalty}
        return self._sampling | {name: value for name, value in others.items() if value is not None}

    @property
    def _sampling(self) -> dict[str, float]:
        names = ("temperature", "top_p", "top_k", "min_p")
        return {name: value for name in names if (value := getattr(self, name)) is not None}


@dataclass(kw_only=True)
class TrainingInputs(ModelInputs):
    """What every command that trains takes."""

    train_data: str | dict | list[str | dict] = option(MISSING, _DATA)
    eval_data: str | dict | list[str | dict] | None = option(
        None, "The same, for evaluation, or a mapping of named sets."
    )
    lora_rank: int | None = option(None, "Train a LoRA adapter of this rank instead of the whole model.")
    lora_alpha: float | None = option(None, "Its alpha. By default 16.")
    lora_dropout: float | None = option(None, "Its dropout. By default 0.")
    target_modules: list[str] | None = option(None, "Its layers' names, or a pattern. By default all linear layers.")
    target_parameters: list[str] | None = option(None, "Fused weights to adapt too, such as experts.down_proj.")
    modules_to_save: list[str] | None = option(None, "Layers to train whole beside it, such as embed_tokens lm_head.")
    resume_from_checkpoint: bool | str | None = option(
        None,
        "The checkpoint folder to resume from. Without a value, the run resumes from the latest checkpoint in "
        "output_dir. With auto, the same command starts the run, resumes it, or does nothing if it has finished.",
    )
    overwrite_output_dir: bool = option(False, "Start afresh, even if output_dir holds an earlier run.")

    @property
    def adapter(self) -> dict[str, object] | None:
        """The trainer's `peft_config`."""
        if (self.lora_rank or 0) < 0 or not 0 <= (self.lora_dropout or 0) < 1:
            raise ValueError("--lora_rank must not be negative, and --lora_dropout must be at least 0 and below 1.")
        if self.lora_rank == 0:  # Which is how a flag overrides a file's adapter.
            return None
        names = [] if self.target_modules in (None, ["all"]) else self.target_modules or []
        is_pattern = len(names) == 1 and not re.fullmatch(r"[\w., ]+", names[0])  # As `all-linear` is to peft.
        targets = names[0] if is_pattern else " ".join(names).replace(",", " ").split()
        adapter = Tuning(None, self.lora_rank, self.lora_alpha, self.lora_dropout, targets).adapter
        more = {name: getattr(self, name) for name in ("target_parameters", "modules_to_save") if getattr(self, name)}
        if more and adapter is None:
            raise ValueError(f"--{min(more)} needs a --lora_rank.")
        more = {name: " ".join(each).replace(",", " ").split() for name, each in more.items()}
        return {**adapter, **more} if isinstance(adapter, dict) else None


@dataclass(kw_only=True)
class PolicyInputs(TrainingInputs):
    """For a method with a reference."""

    ref_model: str | None = option(None, "The reference. By default the model as it starts.")


@dataclass(kw_only=True)
class SamplingInputs(TrainingInputs):
    """For a method that samples."""

    tools: list[str] | None = option(None, "What the policy may call, each a module:function or a file.py:function.")
    environment_factory: str | None = option(None, "What makes an episode's environment, named in the same way.")


@dataclass(kw_only=True)
class OnlineInputs(SamplingInputs, PolicyInputs):
    """For a method whose samples are rewarded."""

    reward_funcs: list[str] | None = option(None, "Each a module:function, a file.py:function, or a reward model.")


@dataclass(kw_only=True)
class TeacherInputs(SamplingInputs):
    """For distillation."""

    teacher_model: str | dict = option(MISSING, "The teacher's name or folder, or a mapping of several by teacher_id.")


@dataclass(kw_only=True)
class CriticInputs(OnlineInputs):
    """For a method with values."""

    value_model: str | None = option(None, "A critic, in place of a value head.")


def reward_source(name: str) -> str | Callable[..., object]:
    """The function that `module:function` or `file.py:function` names. Anything else is a reward model's name."""
    module, _, function = name.rpartition(":")
    if name.endswith(".py"):
        raise ValueError(f"Name the function too, as in {name}:my_reward.")
    if not module or not function.isidentifier() or Path(name).exists():
        return name
    if module.endswith(".py"):
        sys.path.append(str(Path(module).parent.absolute()))  # As a script does, it may import its neighbours.
        namespace = runpy.run_path(module)
    else:
        if "" not in sys.path:
            sys.path.append("")  # An installed command does not look in the current folder, as `python -m` does.
        namespace = vars(import_module(module))
    if not callable(namespace.get(function)):
        raise ValueError(f"{module} has no function {function}.")
    return namespace[function]
