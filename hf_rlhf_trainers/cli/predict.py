"""`hf-rlhf predict`."""

from collections.abc import Sequence
from pathlib import Path

from ..checkpoints.formats import find_ilql_heads
from ..data.errors import printable
from ..data.sources import check_source_names
from ..metrics.output_files import PREDICTIONS_NAME
from ..models.export import trained_task
from ..models.options import Loading
from ..trainers.arguments import ILQLArguments, SFTArguments
from ..trainers.ilql import ILQLTrainer
from ..trainers.sft import SFTTrainer
from .inputs import PredictInputs
from .preflight import check_arguments
from .settings import Settings
from .train import report_metrics
from .usage import setting_up

CONFIG_NAME = "predict_config.yaml"
# `Trainer` takes a quantised model only under an adapter, and a new one changes no output.
_IDLE_ADAPTER = {"r": 1, "target_modules": "all-linear"}


def run(command: str, description: str, flags: Sequence[str]) -> int:
    """Generate for every row, and write the predictions, their metrics and the settings."""
    with setting_up():
        settings = Settings.parse(command, description, flags, PredictInputs, SFTArguments)
        inputs = settings.build(PredictInputs)
        check_source_names(inputs.data)
        loading = inputs.loading_options(settings.given.get("model_init_kwargs"))
        generation, saved = inputs.generation_options, inputs.saved(loading)
        if trained_task(saved, default="language") == "reward":
            raise ValueError(f"{saved} is a reward model, which writes no text. See hf-rlhf score.")
        is_steered = find_ilql_heads(saved) is not None
        args = settings.build(ILQLArguments if is_steered else SFTArguments)
        check_arguments(args)
        if (earlier := Path(args.output_dir, PREDICTIONS_NAME)).exists():
            raise ValueError(f"{earlier} holds earlier predictions. Choose another --output_dir.")
        args.predict_with_generate, args.model_init_kwargs = True, loading
        if args.max_length is None:
            args.max_length = saved.metadata.max_length
        args.dataloader_pin_memory &= args.device.type != "cpu"  # Or torch warns about it.
        is_bare_and_quantized = Loading.parse(loading).quantizes and not saved.adapter_config
        adapter = _IDLE_ADAPTER if is_bare_and_quantized else None
        trainer = (ILQLTrainer if is_steered else SFTTrainer)(inputs.model, args, peft_config=adapter)

    predictions = trainer.predict(inputs.data, metric_key_prefix="predict", **generation)
    file = trainer.save_predictions(predictions)
    report_metrics(trainer, "predict", predictions.metrics or {})
    if trainer.is_world_process_zero():
        settings.save(Path(args.output_dir, CONFIG_NAME))
        print(printable(f"Wrote {len(predictions.rows)} predictions to {file}."))
    trainer.accelerator.end_training()
    return 0
