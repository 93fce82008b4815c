"""`hf-rlhf export`."""

import argparse
from collections.abc import Sequence

from ..data.errors import printable
from .usage import Parser, setting_up


def run(command: str, description: str, flags: Sequence[str]) -> int:
    """Export, and print each way in which the stock class differs from the trained model."""
    parser = Parser(f"hf-rlhf {command}", description=description, argument_default=argparse.SUPPRESS)
    add = parser.add_argument
    add("--model", required=True, help="a saved folder or a Hub name, in our format or another library's")
    add("--output_dir", required=True, help="a new or empty folder")
    add("--task", choices=("reward", "language"), help="which model to write (default: the one that was trained)")
    add("--base_model", help="where an adapter's unquantised base is, if not where the adapter says")
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="default: what the model was trained in")
    add("--trust_remote_code", action="store_true", help="run the code in the model's repository")
    options = vars(parser.parse_args(flags))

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
    return 0
