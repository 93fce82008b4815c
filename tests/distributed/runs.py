"""A whole run, from loading to predictions, that must come out the same however many processes make it."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from hf_rlhf_trainers import (
    AutoModelForCausalLMWithILQLHeads,
    AutoModelForCausalLMWithValueHead,
    AutoModelForSeq2SeqLMWithILQLHeads,
    AutoModelForSeq2SeqLMWithValueHead,
    DPOArguments,
    DPOTrainer,
    GRPOArguments,
    GRPOTrainer,
    ILQLArguments,
    ILQLTrainer,
    PPOArguments,
    PPOTrainer,
    RewardArguments,
    RewardModel,
    RewardTrainer,
    SFTArguments,
    SFTTrainer,
)
from hf_rlhf_trainers.kernels import devices
from hf_rlhf_trainers.models.loading import load_language_model, load_reward_model

from .. import online, tiny
from ..online import preferences
from . import backends

STEP_ROWS = 8


def sft_examples(count, encoder_decoder):
    """The first rank's first batch has no labels at all."""
    rows = tiny.tokenized(count, encoder_decoder)
    return [{**row, "labels": [-100] * len(row["labels"])} for row in rows[:2]] + rows[2:]


class FirstIsBest(transformers.TrainerCallback):
    def on_evaluate(self, args, state, control, metrics=None, **_):
        metrics["eval_earliness"] = -state.global_step


@dataclass
class Run:
    """Four steps with a checkpoint after two, the best model, predictions, and the last two steps again."""

    task: str
    model: str = "stock"
    adapter: dict | None = None
    kind: str = "llama"
    config: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)
    backend_options: dict = field(default_factory=dict)
    ring: int = 1
    budget: int | None = None
    fast: bool = True
    whole_batches: bool = False
    gives_reference: bool = False
    folder: str = ""

    def prepare(self, folder):
        self.folder = folder
        is_classifier = (self.task, self.model) == ("reward", "stock")
        model = (tiny.reward_model if is_classifier else tiny.language_model)(self.kind, **self.config)
        if self.task in ("ppo", "grpo"):
            online.stopping(model)
            tiny.saved(RewardModel.from_backbone(model.config), f"{folder}/judge")
        if self.model != "stock":
            model = (
                RewardModel.from_backbone(model.config)
                if self.model == "reward_model"
                else self._policy.from_pretrained(model)
            )
        tiny.saved(model, f"{folder}/base")

    @property
    def _policy(self):
        if self.task == "ilql":
            return AutoModelForSeq2SeqLMWithILQLHeads if self.kind == "t5" else AutoModelForCausalLMWithILQLHeads
        return AutoModelForSeq2SeqLMWithValueHead if self.kind == "t5" else AutoModelForCausalLMWithValueHead

    def trainer(self, backend, name, source="base", **settings):
        is_whole = backend is None or self.whole_batches
        batches = 1 if is_whole else 2 * torch.distributed.get_world_size() // self.ring
        settings |= {
            "per_device_train_batch_size": STEP_ROWS // batches,
            "gradient_accumulation_steps": min(batches, 2),
        }
        settings |= {"per_device_eval_batch_size": 2, "train_sampling_strategy": "sequential", "max_steps": 4}
        # Adam would otherwise blow the rounding in a gradient of zero up to a whole step.
        settings |= {"learning_rate": 1e-2, "adam_epsilon": 1e-3, "save_strategy": "steps", "save_steps": 2}
        settings |= {"output_dir": f"{self.folder}/{name}", "ring_attention_size": 1 if backend is None else self.ring}
        trainer_class, arguments_class, rows, own_settings = self._task()
        args = backends.arguments(
            backend, arguments_class, self.backend_options, **settings | own_settings | self.settings
        )
        args.max_tokens_per_forward = None if backend is None else self.budget
        model, options = f"{self.folder}/{source}", {"train_dataset": rows, "eval_dataset": self.held_out}
        if self.task in ("ppo", "grpo"):
            options["reward_funcs"] = [online.letters, f"{self.folder}/judge"]
        if self.model == "critic" and source == "base":  # A saved policy brings its own.
            options["value_model"] = f"{self.folder}/judge"
        if self.gives_reference:
            options["ref_model"] = f"{self.folder}/base"
        if self.model == "hydra":
            model = self._policy.from_pretrained(model, num_layers_unfrozen=1)
        elif source == "base" and self.task == "reward":  # Loading draws other random numbers under ZeRO-3.
            model = load_reward_model(model, for_training=True)
        elif source == "base":
            model = load_language_model(model) if self.model == "stock" else self._policy.from_pretrained(model)
        adapter = None if self.adapter is None or source != "base" else tiny.lora(lora_alpha=2, **self.adapter)
        return trainer_class(model, args, **options, peft_config=adapter, callbacks=[FirstIsBest])

    def _task(self):
        if self.task == "reward":
            return RewardTrainer, RewardArguments, preferences(20), {"normalize_reward": True}
        if self.task == "dpo":
            return DPOTrainer, DPOArguments, preferences(20), {"loss_type": ["sigmoid", "sft"], "beta": 0.5}
        # The checkpoint falls within the first rollout, and the second leaves a rank without rows.
        if self.task == "grpo":
            settings = {"num_iterations": 3, "max_completion_length": 5, "per_device_rollout_batch_size": 3}
            return GRPOTrainer, GRPOArguments, online.PROMPTS[:5], settings | {"num_generations": 2, "beta": 0.1}
        if self.task == "ppo":
            settings = {"num_ppo_epochs": 3, "max_completion_length": 5, "per_device_rollout_batch_size": 3}
            settings |= {"scale_rewards": True, "kl_target": 0.1, "kl_horizon": 10, "entropy_coef": 0.01}
            return PPOTrainer, PPOArguments, online.PROMPTS[:9], settings
        rows, settings = sft_examples(20, self.kind == "t5"), {"predict_with_generate": True, "max_new_tokens": 4}
        if self.task == "sft":
            return SFTTrainer, SFTArguments, rows, settings
        rows = [{**row, "reward": number % 3} for number, row in enumerate(tiny.tokenized(20, self.kind == "t5"))]
        return ILQLTrainer, ILQLArguments, rows, settings | {"target_update_rate": 0.3}

    @property
    def held_out(self):
        return preferences(5) if self.task in ("reward", "dpo") else online.EPISODES[:5]

    def __call__(self, backend):
        with pytest.MonkeyPatch.context() as patch:
            # So that the ranks have different numbers of blocks and chunks.
            patch.setattr(devices, "CPU_SIZES", devices.CPU_SIZES._replace(block_tokens=6, chunk_tokens=6))
            return self._run(backend, "one" if backend is None else "many")

    def _run(self, backend, name):
        best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
        trainer = self.trainer(backend, name, metric_for_best_model="earliness", **best)
        loaded_sharded = all(weight.numel() == 0 for weight in trainer.model.get_input_embeddings().parameters(False))
        trainer.train()
        result = {"ranks": trainer.args.world_size, "fast": trainer.compute_path.fast, "logs": comparable_logs(trainer)}
        trainer.save_model()
        trainer.save_predictions(trainer.predict(self.held_out[:3]))
        if backend is not None:
            result["sharded"] = backends.sharded_parts(trainer)
            assert loaded_sharded == (backend == "zero3")
            resumed = self.trainer(backend, "resumed")
            resumed.train(resume_from_checkpoint=f"{self.folder}/many/checkpoint-2")
            resumed.save_model()
            rounding = rounding_on_resume(backend, trainer.args.world_size)
            assert tiny.logged(resumed) == pytest.approx(tiny.logged(trainer), rel=rounding, abs=0)
        return result

    def check(self, backend, results):
        """Compare each rank's result, and the files, with those of one process."""
        expected, folder = self(None), Path(self.folder)
        logs = [pytest.approx(entry, rel=1e-4, abs=1e-4) for entry in expected["logs"]]
        # A tiny model amplifies bf16's rounding, so that only the first loss can be compared.
        is_rounded = self.settings.get("bf16", False)
        first = results[0]["logs"][0]
        assert first["loss"] == pytest.approx(expected["logs"][0]["loss"], rel=5e-3, abs=1e-5)
        assert first.get("ratio", 1) == pytest.approx(1, abs=1e-6)
        expected = {"ranks": len(results), "fast": self.fast, "sharded": backends.SHARDED_PARTS[backend]}
        assert list(results) == [expected | {"logs": results[0]["logs"] if is_rounded else logs}] * len(results)

        assert_same(*(self.reopened(name) for name in ("one", "one/checkpoint-2")))
        if not is_rounded:
            assert_same(self.reopened("many"), self.reopened("one"), 1e-4)
            one, many = (read_lines(folder / name / "generated_predictions.jsonl") for name in ("one", "many"))
            assert (len(many), many) == (3, [tiny.approximately(row) for row in one])
        stays_sharded = self.backend_options.keys() & {"state_dict_type", "stage3_gather_16bit_weights_on_model_save"}
        assert bool(stays_sharded) != any((folder / "many/checkpoint-4").glob("*.safetensors"))
        if not stays_sharded:
            assert_same(self.reopened("many"), best := self.reopened("many/checkpoint-2"))
            rounding = rounding_on_resume(backend, len(results))
            assert_same(self.reopened("resumed"), last := self.reopened("many/checkpoint-4"), rounding)
            assert tiny.relative_error(last, best) > 1e-3
        if not is_rounded:
            assert_same(self.reopened("resumed"), self.reopened("one/checkpoint-4"), 1e-4)
        if self.adapter is not None and not is_rounded:
            self._check_holds_no_base(folder / "many/checkpoint-4")

    def reopened(self, name):
        weights = tiny.weights(self.trainer(None, "unused", source=name).model.float())
        return {name: weight for name, weight in weights.items() if ".reference." not in name}

    def _check_holds_no_base(self, checkpoint):
        base = load_file(Path(self.folder, "base/model.safetensors"))
        frozen = next(tensor for name, tensor in base.items() if ".0." in name and tensor.dim() == 2)
        for file in filter(Path.is_file, checkpoint.rglob("*")):
            assert frozen[0].numpy().tobytes() not in file.read_bytes(), file


def comparable_logs(trainer):
    """Without timings, and without a language model's `eval_loss`, which is a mean over batches as in `Trainer`."""
    unwanted = (
        "runtime",
        "per_second",
        "_time",
        "flos",
        "epoch",
        "tokens_saved",
        "memory_gb",
        *(["eval_loss"] if isinstance(trainer, SFTTrainer) else []),
    )
    logs = [
        {name: value for name, value in entry.items() if not name.endswith(unwanted)}
        for entry in trainer.state.log_history
    ]
    if isinstance(trainer, DPOTrainer):  # Its first rewards are all 0, so rounding alone decides who wins.
        del logs[0]["accuracy"]
    return logs


def rounding_on_resume(backend, ranks):
    """DDP regroups its buckets after a run's first step, which changes the order of a sum of more than two."""
    return 1e-6 if backend == "ddp" and ranks > 2 else 0


def assert_same(found, expected, tolerance=0):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def read_lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def check_runs(backend, runs, jobs=(), count=2, config=None):
    """Launch `runs`, and `jobs` that make their own assertions, all at once."""
    for number, run in enumerate(runs):
        run.prepare(f"run{number}")
    for run, results in zip(runs, backends.on_ranks(backend, [*runs, *jobs], count, config=config), strict=False):
        try:
            run.check(backend, results)
        except Exception as error:
            error.add_note(f"In {run}")
            raise
