"""`python -m hf_rlhf_trainers`, which is also how `accelerate launch -m` starts the command."""

import sys

from .cli import main

if __name__ == "__main__":
    sys.exit(main())
