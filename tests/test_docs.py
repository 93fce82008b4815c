import re

import pytest

from . import launching, tiny


@pytest.mark.parametrize(
    "pages",
    [
        ["README.md"],
        ["docs/sft.md"],
        ["docs/models.md"],
        ["docs/ppo.md"],
        ["docs/ilql.md"],
        ["docs/dpo.md"],
        ["docs/grpo.md"],
        ["docs/reward.md", "docs/checkpoints.md"],
        ["docs/data.md", "docs/command.md"],
    ],
)
def test_the_snippets_run_and_leave_what_they_promise(pages, tmp_path):
    model, namespace = tiny.saved(tiny.language_model()), {}
    text = "".join((launching.ROOT / page).read_text(encoding="utf-8") for page in pages)
    for snippet in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(snippet.replace("EleutherAI/pythia-70m", model), namespace)
    assert (tmp_path / "out/model.safetensors").is_file()
