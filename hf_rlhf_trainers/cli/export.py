"""`hf-rlhf export`."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..data.errors import printable
from .usage import Parser, UsageError, setting_up

# A flag that may also be followed by true or false, as those of `TrainingArguments` may.
_SWITCH: dict[str, Any] = {"nargs": "?", "const": "true", "type": str.lower, "choices": ("true", "false")}


def run(command: str, description: str, flags: Sequence[str]) -> int:
    """Export, print each way in which the stock class differs from the trained model, and upload if asked to."""
    options = vars(_parser(command, description).parse_args(flags))
    pushes = options.pop("push_to_hub", None) == "true"
    name, private = options.pop("hub_model_id", None), options.pop("hub_private_repo", None)
    if not pushes and (name or private):
        raise UsageError("--hub_model_id and --hub_private_repo need --push_to_hub.")

    from .hub import HubRepository

    name = Path(options["output_dir"]).resolve().name if name is None else name
    repository = HubRepository.checked(name, private and private == "true") if pushes else None

    from ..checkpoints.folder import SavedFolder
    from ..models.export import export_model
    from .preflight import check_model

    with setting_up():
        if "base_model" not in options:  # Trainable parameters come without a config.
            check_model(SavedFolder(options["model"]))
        export = export_model(options.pop("model"), **options)
    print(printable(f"Wrote a {export.model_class} to {options['output_dir']}."))
    for difference in export.differences:
        print(printable(f"Differs: {difference}"))
    if repository is not None:
        print(printable(f"Uploaded it to {repository.upload(options['output_dir'])}"))
    return 0


def _parser(command: str, description: str) -> Parser:
    parser = Parser(f"hf-rlhf {command}", description=description, argument_default=argparse.SUPPRESS)
    add = parser.add_argument
    add("--model", required=True, help="A model's or an adapter's folder or name, saved by us or by another library.")
    add("--output_dir", required=True, help="A new or empty folder for the model and its tokenizer.")
    add(
        "--task",
        choices=("reward", "language"),
        help="Write a sequence classifier (reward) or a language model. By default the kind that was trained. It is "
        "required for a model with a value head that another library saved.",
    )
    add(
        "--base_model",
        help="The unquantised model to merge the adapter into. By default the base model that the adapter names.",
    )
    add(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="The dtype of the exported weights. By default the dtype that the model was trained in.",
    )
    add("--trust_remote_code", action="store_true", help="Allow the code in the model's repository to run.")
    add(
        "--push_to_hub",
        help="Also upload the export to the Hugging Face Hub. Log in first with `hf auth login`, or set HF_TOKEN. In "
        "an existing repository, the new weights replace the old ones.",
        **_SWITCH,
    )
    add("--hub_model_id", help="The repository, as NAME or OWNER/NAME. By default the name of output_dir.")
    add(
        "--hub_private_repo",
        help="Create the repository as a private one. If it already exists and is public, nothing is uploaded.",
        **_SWITCH,
    )
    return parser
