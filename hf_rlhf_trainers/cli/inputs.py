"""The options that a command has besides its trainer's arguments."""

import runpy
import sys
from collections.abc import Callable
from dataclasses import MISSING, dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from ..checkpoints.folder import SavedFolder
from ..data.fields import MAX_RESPONSES
from ..models.options import Loading
from ..trainers.arguments import OnlineArguments, option
from .adapter import adapter_config, layer_names, target_layers
from .preflight import check_model

_DATA = (
    "Give one or more files, folders, glob patterns or Hub datasets. To set a source's own options, write it as a "
    "mapping of path, weight, max_rows and columns."
)
_FUNCTION = "module:function or file.py:function"
_LOADING = ("load_in_4bit", "load_in_8bit", "dtype", "attn_implementation", "revision", "trust_remote_code")


@dataclass(kw_only=True)
class ModelInputs:
    """A model, and how it is loaded."""

    model: str = option(
        MISSING, "The model's name on the Hub, or its folder. Training on an adapter's folder continues that adapter."
    )
    load_in_4bit: bool = option(
        False, "Quantise the frozen weights to 4 bits (NF4), which with LoRA is QLoRA. Needs the bitsandbytes extra."
    )
    load_in_8bit: bool = option(False, "Quantise the frozen weights with LLM.int8(). Needs the bitsandbytes extra.")
    dtype: str | None = option(
        None,
        "The type in which the weights are loaded. Training defaults to float32, or to bfloat16 for an adapter's "
        "frozen base on a GPU. For mixed precision, leave this out and set the option bf16.",
        choices=("float32", "bfloat16", "float16", "auto"),
    )
    attn_implementation: str | None = option(
        None, "The attention implementation that transformers loads the model with, such as sdpa or flash_attention_2."
    )
    revision: str | None = option(
        None, "The model's branch, tag or commit on the Hub. It does not apply to the run's other models."
    )
    trust_remote_code: bool = option(
        False, "Allow the code in the model's repository to run. It does not apply to the run's other models."
    )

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

    rollout_engine: str | None = option(
        None, "Sample with your own RolloutEngine, named as module:Class or file.py:Class and built without arguments."
    )
    per_device_rollout_batch_size: int | None = option(
        None, "How many answers each process samples at a time. The default is 32, or num_return_sequences if larger."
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
class GenerationInputs(ModelInputs):
    """How the tokens of an answer are chosen, in `predict` and `chat`."""

    do_sample: bool | None = option(
        None,
        "Sample instead of taking the likeliest token. Setting temperature, top_p, top_k or min_p turns it on. "
        "Otherwise the model's generation config decides, as it does for those options.",
    )
    temperature: float | None = option(None, "The sampling temperature. Higher values give more varied answers.")
    top_p: float | None = option(None, "Sample only from the likeliest tokens whose probabilities add up to this.")
    top_k: int | None = option(None, "Sample only from this many of the likeliest tokens.")
    min_p: float | None = _online("min_p")
    repetition_penalty: float | None = option(None, "Above 1, tokens that have already appeared become less likely.")
    stop_strings: list[str] | None = _online("stop_strings")  # noqa: RUF009

    def __post_init__(self) -> None:
        if self._sampling and self.do_sample is False:
            raise ValueError(f"--{min(self._sampling)} is for sampling, which --do_sample false switches off.")
        if any(value <= 0 for value in (self.temperature, self.top_p, self.repetition_penalty) if value is not None):
            raise ValueError(
                "--temperature, --top_p and --repetition_penalty must be above 0. For greedy decoding, pass "
                "--do_sample false."
            )
        if (self.top_k or 0) < 0 or (self.top_p or 0) > 1:
            raise ValueError("--top_k must not be negative, and --top_p must be at most 1.")

    @property
    def generation_options(self) -> dict[str, Any]:
        """The options that are set, as keywords for `generate`. Setting a sampling option implies `do_sample`."""
        others = {"do_sample": bool(self._sampling) or self.do_sample, "repetition_penalty": self.repetition_penalty}
        return self._sampling | {name: value for name, value in others.items() if value is not None}

    @property
    def _sampling(self) -> dict[str, float]:
        names = ("temperature", "top_p", "top_k", "min_p")
        return {name: value for name in names if (value := getattr(self, name)) is not None}


@dataclass(kw_only=True)
class PredictInputs(GenerationInputs, EngineInputs):
    """What `predict` takes."""

    data: str | dict | list[str | dict] = option(MISSING, f"The prompts, with or without reference answers. {_DATA}")
    num_return_sequences: int = option(
        1, "How many answers to sample for each prompt. The metrics are computed on the first answer."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_return_sequences > 1 and self.do_sample is False:
            raise ValueError("--num_return_sequences above 1 needs sampling, so leave out --do_sample false.")
        if not 1 <= self.num_return_sequences <= MAX_RESPONSES:
            raise ValueError(f"--num_return_sequences must be from 1 to {MAX_RESPONSES:,}.")
        self.do_sample = self.num_return_sequences > 1 or self.do_sample

    @property
    def uses_engine(self) -> bool:
        """Whether a rollout engine writes the answers, and not the trainer's call of `generate`."""
        is_named = self.rollout_engine or self.use_vllm or self.use_transformers_continuous_batching
        is_implied = self.num_return_sequences > 1 or self.stop_strings or self.per_device_rollout_batch_size
        return bool(is_named or is_implied)


@dataclass(kw_only=True)
class TrainingInputs(ModelInputs):
    """The options of every training command."""

    train_data: str | dict | list[str | dict] = option(MISSING, f"The training data. {_DATA}")
    eval_data: str | dict | list[str | dict] | None = option(
        None,
        "The evaluation data, in the same forms as train_data. It may also be a mapping from names to datasets, "
        "which are evaluated separately.",
    )
    lora_rank: int | None = option(
        None, "Train a LoRA adapter of this rank instead of the whole model. 0 turns off the adapter of a YAML file."
    )
    lora_alpha: float | None = option(None, "LoRA's alpha, which scales the adapter's output. The default is 16.")
    lora_dropout: float | None = option(None, "The dropout probability on LoRA's input. The default is 0.")
    target_modules: list[str] | None = option(
        None,
        "The names of the layers that get an adapter, or one regular expression. For LoRA the default is every "
        "linear layer. Also accepted as lora_target_modules.",
        other_names=["lora_target_modules"],
    )
    target_parameters: list[str] | None = option(
        None,
        "Weights that get an adapter although they are not linear layers, such as experts.down_proj in a mixture of "
        "experts. Also accepted as lora_target_parameters.",
        other_names=["lora_target_parameters"],
    )
    modules_to_save: list[str] | None = option(
        None,
        "Layers that are trained in full and saved with the adapter, such as embed_tokens and lm_head. Also accepted "
        "as lora_modules_to_save.",
        other_names=["lora_modules_to_save"],
    )
    resume_from_checkpoint: bool | str | None = option(
        None,
        "With auto, the same command starts the run, resumes it, or does nothing if it has finished. You can also "
        "give a checkpoint's folder, or no value for the latest checkpoint in output_dir.",
    )
    overwrite_output_dir: bool = option(
        False,
        "Start afresh: delete the checkpoints, model and results of an earlier run in output_dir. Other files stay.",
    )
    use_dora: bool | None = option(None, "Train the LoRA adapter as DoRA, which also learns each weight's magnitude.")
    use_rslora: bool | None = option(
        None, "Use rank-stabilised LoRA, which divides alpha by the square root of the rank instead of the rank."
    )
    peft_config: dict | None = option(
        None,
        "Any options of a peft config, as a YAML mapping or as JSON. They are combined with lora_rank and the other "
        "adapter options. Its peft_type is LORA unless you name another, such as IA3.",
    )
    early_stopping_patience: int | None = option(
        None,
        "Stop once metric_for_best_model has not improved for this many evaluations in a row. The default metric is "
        "the reward for grpo and ppo, and otherwise the loss. Needs evaluation data and an eval_strategy.",
    )
    early_stopping_threshold: float = option(
        0.0, "For early stopping, a metric counts as improved only if it beats the best value by more than this."
    )

    @property
    def adapter(self) -> dict[str, object] | None:
        """The trainer's `peft_config`."""
        if (self.lora_rank or 0) < 0:
            raise ValueError("--lora_rank must not be negative.")
        if self.lora_rank == 0:  # Which is how a flag overrides a file's adapter.
            return None
        names = ("lora_rank", "lora_alpha", "lora_dropout", "use_dora", "use_rslora")
        shorthands = {name: getattr(self, name) for name in names}
        shorthands["target_modules"] = target_layers(self.target_modules)
        shorthands |= {name: layer_names(getattr(self, name)) for name in ("target_parameters", "modules_to_save")}
        shorthands = {name: value for name, value in shorthands.items() if value is not None}
        if self.lora_rank or self.peft_config is not None:
            return adapter_config(self.peft_config or {}, shorthands)
        if idle := [name for name, value in shorthands.items() if value and value != "all-linear"]:
            raise ValueError(f"The adapter's options (--{', --'.join(idle)}) need a lora_rank or a peft_config.")
        return None


@dataclass(kw_only=True)
class PolicyInputs(TrainingInputs):
    """The options of a method that has a reference model."""

    ref_model: str | None = option(
        None, "The reference model's name or folder. The default is the model as it is before training."
    )


@dataclass(kw_only=True)
class SamplingInputs(TrainingInputs):
    """The options of a method that samples answers during training."""

    tools: list[str] | None = option(None, f"The functions that the model may call, each named as {_FUNCTION}.")
    environment_factory: str | None = option(
        None, f"The function or class that creates the environment of an episode, named as {_FUNCTION}."
    )


@dataclass(kw_only=True)
class OnlineInputs(SamplingInputs, PolicyInputs):
    """The options of a method that learns from rewards for its samples."""

    reward_funcs: list[str] | None = option(
        None, f"One or more rewards. Each is a reward model's name or folder, or a function named as {_FUNCTION}."
    )


@dataclass(kw_only=True)
class TeacherInputs(SamplingInputs):
    """The options of distillation."""

    teacher_model: str | dict = option(
        MISSING, "The teacher's name or folder. For several teachers, give a mapping from each row's teacher_id to one."
    )


@dataclass(kw_only=True)
class CriticInputs(OnlineInputs):
    """The options of a method that has a critic."""

    value_model: str | None = option(
        None, "The name or folder of a separate critic. By default a value head on the model estimates the values."
    )


def reward_source(name: str) -> str | Callable[..., object]:
    """The function that `module:function` or `file.py:function` names. Anything else is a reward model's name."""
    module, _, function = name.rpartition(":")
    if name.endswith(".py"):
        raise ValueError(f"Name the function too, as in {name}:my_reward.")
    if not module or not function.isidentifier() or Path(name).exists():
        return name
    if module.endswith(".py"):
        sys.path.append(str(Path(module).parent.absolute()))  # As a script does, it may import its neighbours.
        found = runpy.run_path(module).get(function)
    else:
        if "" not in sys.path:
            sys.path.append("")  # An installed command does not look in the current folder, as `python -m` does.
        found = getattr(import_module(module), function, None)  # A package may load its names on first use.
    if not callable(found):
        raise ValueError(f"{module} has no function {function}.")
    return found
