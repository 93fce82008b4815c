"""What TRL's trainers that sample do alike."""

import math
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, cast

import datasets
import torch
from accelerate.utils import set_seed
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import ProcessorMixin, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import TrainOutput

from ..data.chat.rendering import template_stop_ids
from ..data.chat.replies import ReplyReader
from ..data.processors.prompt import Prompt
from ..forward.hooks import overriding, patch_method
from ..forward.runner import ModelRunner
from ..introspection import id_list, is_encoder_decoder
from ..models.vocabulary import stop_at
from ..rollouts.actor import Actor, Seeds
from ..rollouts.background import Caller
from ..rollouts.engines.base import RolloutEngine
from ..rollouts.schedule import BatchPlan
from ..rollouts.types import Episode, RolloutRequest, RolloutShape
from ..trainers.base import Inputs, StepResult
from ..trainers.online import OnlineTrainer
from .base import TrlTrainer
from .completions import decode_as_trl
from .options import Options, Setting
from .prompts import TrlPromptPipeline, batches_per_rollout, group_size, shuffled
from .reward_funcs import TrlRewards
from .rollouts import RolloutPrompts, TrlRolloutManager
from .rows import first_row
from .sampling import StockEngine, check_generation_kwargs, sampling_config
from .tools import TrlToolbox

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "use_vllm")
SAMPLING_OPTIONS = Options(
    honoured={
        *_SAMPLING,
        *("max_completion_length", "shuffle_dataset", "generation_kwargs", "chat_template_kwargs"),
        "cache_implementation",
        *("use_transformers_continuous_batching", "use_transformers_paged", "max_tool_calling_iterations"),
        *("vllm_mode", "vllm_enable_sleep_mode", "vllm_gpu_memory_utilization", "vllm_max_model_length"),
        *("vllm_server_base_url", "vllm_server_host", "vllm_server_port", "vllm_server_timeout"),
        *("log_completions", "num_completions_to_print", "log_unique_prompts"),
    },
    harmless={
        *("ds3_gather_for_generation", "transformers_continuous_batching_config", "vllm_model_impl"),
        *("vllm_group_port", "log_multimodal"),
    },
    refused={
        "vllm_tensor_parallel_size": "Start `vllm serve --tensor-parallel-size`, and set vllm_mode='server'.",
        "vllm_structured_outputs_regex": "Reward the format instead, or sample under it in a rollout_func.",
    },
)


def extended(options: Options, honoured: Collection[str], refused: Mapping[str, str] | None = None) -> Options:
    """`options` with further fields."""
    return Options({*options.honoured, *honoured}, options.harmless, {**options.refused, **(refused or {})})


class TrlOnlineTrainer(TrlTrainer, OnlineTrainer):
    """Takes prompts, draws tokens, makes batches and evaluates as TRL does, so that one seed gives the same of each.

    Attributes:
        generation_config: What the model samples under, unless vLLM or continuous batching does that.
        eos_token_ids: The tokens that end a completion.
        chat_template_kwargs: The keywords for the chat template.
    """

    pipeline_class, rollout_manager_class = TrlPromptPipeline, TrlRolloutManager
    toolbox_class = TrlToolbox
    private_hooks = (
        *("_generate_and_score_completions", "_generate", "_generate_single_turn", "_tokenize_prompts"),
        *("_tool_call_loop", "_calculate_rewards", "_compute_loss", "_get_per_token_logps_and_entropies"),
        *("_get_train_sampler", "_get_eval_sampler", "_set_signature_columns_if_needed", "_get_tool_suffix_ids"),
        *("_log_metric", "_log_completion_extra", "_get_last_hidden_state"),
        *("get_high_entropy_mask", "get_off_policy_mask", "get_gamma_weights"),
    )
    counts_input_tokens = False  # They count when they are sampled.
    max_completion_length, shuffle_dataset, log_completions = Setting(), Setting(), Setting()
    log_unique_prompts, num_completions_to_print, max_tool_calling_iterations = Setting(), Setting(), Setting()
    chat_template_kwargs = Setting("template_options", "data_pipeline")
    data_pipeline: TrlPromptPipeline
    rollout_manager: TrlRolloutManager

    @property
    def rollout_shape(self) -> RolloutShape:  # type: ignore[override]
        steps = math.ceil(batches_per_rollout(self.args) / self.args.gradient_accumulation_steps)
        return RolloutShape(group_size(self.args), steps, getattr(self.args, "num_iterations", 1))

    @property
    def is_on_policy(self) -> bool:
        return self.args.gradient_accumulation_steps % (batches_per_rollout(self.args) * self.rollout_shape.epochs) == 0

    def check_rollout_size(self) -> None:
        """The config has seen to that."""

    def configure_method(self) -> None:
        args = self.args
        vars(self).update({name: getattr(args, name) for name in _SAMPLING})
        self._counted_tokens, self._without_value = 0, set[str]()
        self._step_count: Tensor | int | None = None
        self.num_generations_eval = getattr(args, "num_generations_eval", None) or group_size(args)
        if args.max_tokens_per_forward:
            raise ValueError(
                "max_tokens_per_forward is not supported in hf_rlhf_trainers.trl, since it would change TRL's "
                "batches. To use it, import the trainer from hf_rlhf_trainers."
            )
        if self._uses_generate:
            check_generation_kwargs(args)
        with overriding(args, generation_kwargs=None if self._uses_generate else args.generation_kwargs):
            super().configure_method()

    def create_rewards(
        self, reward_funcs: object, tokenizers: object, environment_classes: Sequence[type], caller: Caller
    ) -> TrlRewards:
        options = self.data_pipeline.present_template_options
        return TrlRewards(reward_funcs, tokenizers, environment_classes, caller, self.args, options)

    def finish_setup(self) -> None:
        model, tokenizer = self.model, self.data_pipeline.row_tokenizer.tokenizer
        if is_encoder_decoder(model):
            raise ValueError(
                "This trainer supports only decoder-only models, as in TRL. For an encoder-decoder, import the "
                "trainer from hf_rlhf_trainers."
            )
        if not isinstance(first_row(self.train_dataset).get("prompt"), str):
            stop_at(model, template_stop_ids(tokenizer))
        stop_ids = [*id_list(tokenizer.eos_token_id), *id_list(model.generation_config.eos_token_id)]
        self.eos_token_ids = list(dict.fromkeys(stop_ids))
        if self._uses_generate:
            has_images = isinstance(self.processing_class, ProcessorMixin)
            suppressed = id_list(getattr(model.config, "image_token_id", None) if has_images else None)
            self.generation_config = sampling_config(self.args, tokenizer, self.eos_token_ids, suppressed)
        self.rollout_manager.collator = self.data_pipeline.collator
        super().finish_setup()
        set_seed(self.args.seed, device_specific=True)

    def request_settings(self) -> RolloutRequest:
        settings = super().request_settings()._replace(stop_token_ids=self.eos_token_ids)
        length = self.generation_config.max_new_tokens if self._uses_generate else None
        return settings._replace(max_new_tokens=length or settings.max_new_tokens)

    def default_engine(self, runner: ModelRunner, reader: ReplyReader, settings: RolloutRequest) -> RolloutEngine:
        if not self._uses_generate:
            return super().default_engine(runner, reader, settings)
        # Generation rounds otherwise than training, which would show in a ratio or a KL divergence.
        is_compared = self.reference is not None or not self.is_on_policy
        return StockEngine(runner, self.generation_config, self.accelerator, keeps_numbers=not is_compared)

    def play(self, actor: Actor, prompts: Sequence[Prompt], seeds: Seeds) -> list[Episode]:
        episodes = super().play(actor, prompts, seeds)
        for episode in episodes:
            decode_as_trl(episode, actor.processor.records)
        return episodes

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        """Train as `OnlineTrainer` does, but as in TRL a step's `on_step_begin` comes before its rollout."""
        stock, latest = self.callback_handler.on_step_begin, None

        def once(args: TrainingArguments, state: TrainerState, control: TrainerControl) -> TrainerControl:
            nonlocal latest
            before, latest = latest, (id(state), state.global_step)  # `auto_find_batch_size` starts with a new state.
            return control if latest == before else stock(args, state, control)

        with patch_method(self.callback_handler, "on_step_begin", once):
            return super().train(*args, **kwargs)

    def roll_out(self, plan: BatchPlan) -> list[Episode]:
        manager, prompts = self.rollout_manager, cast(RolloutPrompts, plan.prompts)
        if prompts.starts_epoch:
            torch.empty((), dtype=torch.int64).random_()  # What TRL's loader draws as the seed of its workers.
        self.control = self.callback_handler.on_step_begin(self.args, self.state, self.control)
        episodes = super().roll_out(plan)
        manager.shuffle(episodes, prompts, self.rollout_shape.epochs)
        self.state.num_input_tokens_seen += sum(len(each.prompt.ids) + each.length for each in episodes)
        self.metric_tracker.add(self.known(manager.metrics))
        manager.metrics = {}  # They are logged once, and not again with each step that reuses the rollout.
        return episodes

    def known(self, metrics: Mapping[str, float]) -> dict[str, Tensor]:
        """Those that are not NaN, for `record`. A name that has had no other value by the next log shows None."""
        self._without_value |= {name for name, value in metrics.items() if math.isnan(value)}
        return {name: torch.tensor(value) for name, value in metrics.items() if not math.isnan(value)}

    def batch_mean(self, values: Tensor, mask: Tensor | None = None) -> Tensor:
        """The mean of `values`, under a `mask` of their shape, over the batches that all processes are running."""
        mask = torch.ones_like(values, dtype=torch.bool) if mask is None else mask
        sums = torch.stack([values.detach().float().where(mask, 0).sum(), mask.sum()])
        total, count = self.accelerator.reduce(sums, "sum")
        return total / count.clamp(min=1)

    def count_tokens(self, inputs: Inputs) -> int:
        """Tokens count when they are sampled, in the state, which has those of all processes and is resumed."""
        before, self._counted_tokens = self._counted_tokens, self.state.num_input_tokens_seen
        return self._counted_tokens - before if self.args.process_index == 0 else 0

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Inputs], Tensor | int | None]:
        self._step_start = time.perf_counter()
        batches, self._step_count = super().get_batch_samples(epoch_iterator, num_batches, device)
        return batches, self._step_count

    def compute_loss(
        self, model: nn.Module, inputs: Inputs, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """As in TRL, an override need not pass `num_items_in_batch` on."""
        count = self._step_count if self.is_in_train and self.model.training else num_items_in_batch
        return super().compute_loss(model, inputs, return_outputs, count)

    def training_step(self, model: nn.Module, inputs: Inputs, num_items_in_batch: Tensor | int | None = None) -> Tensor:
        loss = super().training_step(model, inputs, num_items_in_batch)
        if self.accelerator.sync_gradients:
            self.record({"step_time": torch.tensor(time.perf_counter() - self._step_start)})
        return loss

    def training_metrics(self) -> dict[str, float]:
        metrics = super().training_metrics()
        if "completions/mean_length" not in metrics:  # Nothing was sampled since the last log.
            del metrics["num_tokens"]
        return metrics

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        prefix = "" if "loss" in logs or "train_loss" in logs else "eval_"
        while self._without_value:
            logs.setdefault(prefix + self._without_value.pop(), None)  # type: ignore[arg-type]
        super().log(logs, start_time)
        if "loss" in logs:
            self.rollout_manager.log_table(self.state.global_step)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader:
        """The prompts in a shuffled order, each `num_generations_eval` times in a row."""
        args, size = self.args, self.num_generations_eval
        dataset = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        if (dataset := self.eval_dataset if dataset is None else dataset) is None:
            raise ValueError("Trainer: evaluation requires an eval_dataset.")
        if args.eval_batch_size * args.world_size % size:
            raise ValueError(
                "per_device_eval_batch_size x processes must be a multiple of num_generations_eval (by default "
                f"num_generations), which is {size}."
            )
        if isinstance(dataset := self.prepare_dataset(dataset, "eval"), datasets.IterableDataset):
            dataset = [row for row in dataset.shuffle(seed=args.seed) for _ in range(size)]
            order = list(range(len(dataset)))
        else:
            order = [index for index in shuffled(len(dataset), args.seed) for _ in range(size)]

        def collate(rows: list[Any]) -> Inputs:
            return {"groups": self.data_collator(rows)["prompts"]}

        batching = {"collate_fn": collate, "drop_last": args.dataloader_drop_last}
        return self.accelerator.prepare(DataLoader(dataset, args.eval_batch_size, sampler=order, **batching))

    def evaluate_batch(
        self, model: nn.Module, inputs: Inputs, loss_only: bool, ignore_keys: list[str] | None = None
    ) -> StepResult:
        """The training loss on a rollout of the batch's own. `predict` samples once for each prompt instead."""
        if "groups" not in inputs:
            return super().evaluate_batch(model, inputs, loss_only, ignore_keys)
        episodes = self.evaluation_episodes(model, inputs["groups"])
        batch, metrics = self.evaluation_inputs(episodes)
        self.record(self.known(metrics))
        with torch.no_grad(), self.compute_loss_context_manager():
            return self.compute_loss(model, batch).detach(), None, None

    @property
    def _uses_generate(self) -> bool:
        return not (self.args.use_vllm or self.args.use_transformers_continuous_batching)
