import pytest

import hf_rlhf_trainers
from hf_rlhf_trainers.errors import require

from . import launching, tiny


def test_every_public_name_loads_and_is_documented():
    assert all(getattr(hf_rlhf_trainers, name).__doc__ for name in hf_rlhf_trainers.__all__)
    with pytest.raises(AttributeError, match="Missing"):
        _ = hf_rlhf_trainers.Missing


def test_a_missing_library_says_what_to_install():
    with pytest.raises(ModuleNotFoundError, match=r"ROUGE needs not_there\. Install it with: pip install not-there"):
        require("not_there.scorer", "ROUGE")


@pytest.mark.launch
def test_importing_loads_nothing_heavy_and_registers_nothing():
    launching.run(
        "-c",
        """
import sys, hf_rlhf_trainers
assert "torch" not in sys.modules
from hf_rlhf_trainers import *
import transformers
assert not {"evaluate", "rouge_score", "sacrebleu"} & set(sys.modules)
assert not any("rlhf" in name for name in transformers.AttentionInterface())
""",
    )


def test_a_models_own_loss_function_is_still_where_the_fast_path_looks_for_it():
    model = tiny.language_model()
    model.loss_function = len
    assert vars(model)["_loss_function"] is len
