"""`hf-rlhf predict`."""

import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from transformers.trainer_utils import speed_metrics

from ..checkpoints.folder import SavedFolder
from ..checkpoints.formats import find_ilql_heads
from ..data.errors import printable
from ..data.rows import RowSource
from ..data.sources import check_source_names
from ..metrics.output_files import PREDICTIONS_NAME
from ..metrics.records import EvalRecord
from ..models.export import trained_task
from ..models.options import Loading
from ..trainers.arguments import ILQLArguments, SFTArguments
from ..trainers.components.data_kinds import SFTPipeline
from ..trainers.ilql import ILQLTrainer
from ..trainers.sft import SFTTrainer
from .inputs import PredictInputs
from .jobs import Job, model_stamp
from .predictor import Predictor
from .preflight import check_arguments
from .sampling import named_engine, sampling_arguments
from .settings import Settings
from .train import report_metrics
from .usage import UsageError, setting_up

CONFIG_NAME = "predict_config.yaml"
_RESULTS_NAME = "predict_results.json"
# `Trainer` takes a quantised model only under an adapter, and a new one changes no output.
_IDLE_ADAPTER = {"r": 1, "target_modules": "all-linear"}
# A job resumes only with the same model, data and these options. Batch sizes may change, as after an OOM error.
_DECIDING = (
    *("load_in_4bit", "load_in_8bit", "dtype", "revision", "model_init_kwargs", "bf16", "fp16", "seed"),
    *("num_return_sequences", "do_sample", "temperature", "top_p", "top_k", "min_p", "repetition_penalty"),
    *("stop_strings", "max_new_tokens", "generation_max_length", "generation_num_beams", "generation_config"),
    *("rollout_engine", "use_vllm", "columns", "max_length", "chat_template_path", "train_on", "predict_turns"),
)


def run(command: str, description: str, flags: Sequence[str]) -> int:
    """Generate an answer for each row, and write the answers, their metrics and the settings. A killed job resumes."""
    with setting_up():
        settings = Settings.parse(command, description, flags, PredictInputs, SFTArguments)
        inputs = settings.build(PredictInputs)
        check_source_names(inputs.data)
        loading = inputs.loading_options(settings.given.get("model_init_kwargs"))
        check_language_model(saved := inputs.saved(loading))
        is_steered = find_ilql_heads(saved) is not None
        args = settings.build(ILQLArguments if is_steered else SFTArguments)
        check_arguments(args)
        args.predict_with_generate, args.model_init_kwargs = True, loading
        if args.max_length is None:
            args.max_length = saved.metadata.max_length
        args.dataloader_pin_memory &= args.device.type != "cpu"  # Or torch warns about it.
        sampling = sampling_arguments(inputs, args, is_steered)
        source = SFTPipeline(args, SFTArguments, None).open(inputs.data, "data")
        assert isinstance(source, RowSource)
        job = _job(folder := Path(args.output_dir), source, settings)
        engine = None if inputs.rollout_engine is None else named_engine(inputs.rollout_engine)
        is_bare_and_quantized = Loading.parse(loading).quantizes and not saved.adapter_config
        adapter = _IDLE_ADAPTER if is_bare_and_quantized else None
        trainer = (ILQLTrainer if is_steered else SFTTrainer)(inputs.model, args, peft_config=adapter)
        predictor = Predictor(trainer, source, inputs, sampling, engine)

    if trainer.is_world_process_zero():
        settings.save(folder / CONFIG_NAME)
        (folder / _RESULTS_NAME).unlink(missing_ok=True)
        if job.done:
            print(f"Resuming after {job.done:,} of {job.total:,} rows.")
    started, rows = time.time(), job.total - job.done
    with predictor.sampler.synced():
        notes = job.run(predictor, predictor.chunk_size, "Generating", divide=False)
    if trainer.is_world_process_zero():
        metrics = _metrics(trainer, records := [record for note in notes for record in note])
        metrics |= predictor.loop_metrics | speed_metrics("predict", started, rows, -(-rows // predictor.chunk_size))
        trainer.callback_handler.on_predict(args, trainer.state, trainer.control, metrics)
        report_metrics(trainer, "predict", metrics)
        print(printable(f"Wrote {len(records)} predictions to {job.output}."))
    trainer.accelerator.end_training()
    return 0


def check_language_model(saved: SavedFolder) -> None:
    """Raise if `saved` is a reward model."""
    if trained_task(saved, default="language") == "reward":
        raise ValueError(f"{saved} is a reward model, which cannot generate text. To use it, run hf-rlhf score.")


def _job(folder: Path, source: RowSource, settings: Settings) -> Job:
    """A new job, or one that was stopped. Any other predictions in the folder are refused."""
    values = {name: each.default for name, each in settings.options.items()} | dict(settings.given)
    deciding = {name: values.get(name) for name in _DECIDING}
    deciding |= {"model": model_stamp(settings.given["model"]), "sources": [each.columns for each in source.members]}
    try:
        job = Job(folder / PREDICTIONS_NAME, source, deciding)
    except UsageError as error:
        raise UsageError(f"{folder} holds earlier predictions. {error}") from None
    if job.done and job.done == job.total and (folder / _RESULTS_NAME).exists():
        raise UsageError(f"{job.output} holds earlier predictions. Choose another --output_dir.")
    return job


def _metrics(trainer: SFTTrainer, records: list[EvalRecord]) -> dict[str, float]:
    """The metrics over all rows, equal to those of a single evaluation loop."""
    losses = [record["batch_loss"] for record in records if record.get("batch_loss") is not None]
    metrics = {"loss": fmean(losses) if losses else None} | (trainer.summarize(records) if records else {})
    return {f"predict_{name}": value for name, value in metrics.items() if value is not None}
