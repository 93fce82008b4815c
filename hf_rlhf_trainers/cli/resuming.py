"""What an output folder already holds, and whether a run may start or go on there."""

import logging
import re
from pathlib import Path

from ..checkpoints.folder import SavedFolder
from ..checkpoints.names import METADATA_NAME
from ..checkpoints.resuming import check_whole, last_whole_checkpoint
from ..data.errors import printable
from ..metrics.output_files import PREDICTIONS_NAME
from ..trainers.arguments import BaseArguments
from .inputs import TrainingInputs

logger = logging.getLogger(__name__)

CONFIG_NAME = "run_config.yaml"
_EARLIER_RUN = (METADATA_NAME, "*.safetensors", "pytorch_model*.bin", "adapter_model.bin", "checkpoint-*")


def checkpoint_to_resume(command: str, inputs: TrainingInputs, args: BaseArguments) -> str | bool | None:
    """What `train` is to resume from, or None. Raises if the run would overwrite another, or is not its run."""
    folder, asked, is_first = Path(args.output_dir), inputs.resume_from_checkpoint, args.process_index == 0
    is_used = any(any(folder.glob(pattern)) for pattern in (*_EARLIER_RUN, *[PREDICTIONS_NAME] * args.do_predict))
    if not asked:
        if is_used:
            raise ValueError(
                f"{folder} holds an earlier run. Choose another --output_dir, or --resume_from_checkpoint."
            )
        return None
    checkpoint = last_whole_checkpoint(folder, quiet=True) if asked is True else asked
    check_whole(checkpoint, need_optimizer=False)
    _check_same_run(Path(checkpoint), command, inputs.adapter)
    if is_used and Path(checkpoint).resolve().parent != folder.resolve() and is_first:
        logger.warning(printable(f"{folder} holds an earlier run, which the one from {checkpoint} will overwrite."))
    return asked  # Only the trainer knows which files of its own the latest checkpoint must have.


def _check_same_run(checkpoint: Path, command: str, adapter: dict[str, object] | None) -> None:
    config = checkpoint.resolve().with_name(CONFIG_NAME)
    title = re.match(rb"# hf-rlhf (\w+),", config.read_bytes()) if config.is_file() else None
    if title and (earlier := title[1].decode()) != command:
        raise ValueError(f"{checkpoint} is of hf-rlhf {earlier}. To start {command} from it, pass it as --model.")
    saved = SavedFolder(checkpoint).adapter_config
    for key, flag in (("r", "--lora_rank"), ("lora_alpha", "--lora_alpha")) if adapter else ():
        if adapter and saved.get(key) != adapter[key]:
            raise ValueError(f"{checkpoint} was trained with {flag} {saved.get(key, 'unset')}, and resumes only so.")
