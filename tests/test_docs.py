"""The manual's code runs, and its links lead somewhere."""

import re
import shlex
import sys
from functools import partial
from pathlib import Path
from types import ModuleType

import pytest

from hf_rlhf_trainers.cli import main

from . import agents, commands, launching, tiny
from .distributed import backends

PAGES = ["README.md", *sorted(str(page.relative_to(launching.ROOT)) for page in launching.ROOT.glob("docs/**/*.md"))]
GENERATED = ("docs/options.md", "docs/api.md")  # Their code comes from docstrings, and is not meant to run.
ON_RANKS = "docs/distributed.md"
GUIDES = [page for page in PAGES if page.startswith("docs/guides/")]


def text_of(page):
    return (launching.ROOT / page).read_text(encoding="utf-8")


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", text_of(page), re.DOTALL | re.MULTILINE)


def is_snippet(kind, code):
    return kind in ("python", "yaml") or (kind == "sh" and re.search("^hf-rlhf ", code, re.MULTILINE))


def snippets(page):
    return [] if page in GENERATED else [block for block in blocks(page) if is_snippet(*block)]


def run_page(page, model, _backend=None):
    sys.modules["snippets"] = ModuleType("snippets")  # Arguments are pickled, so their class needs a module.
    namespace = vars(sys.modules["snippets"])
    for kind, code in snippets(page):
        code = re.sub("EleutherAI/pythia-70m|HuggingFaceTB/SmolLM2-135M-Instruct", model, code)
        if kind == "python":
            exec(re.sub(r'(max_steps=|"max_steps": )\d+', r"\g<1>2", code) if page in GUIDES else code, namespace)
        elif kind == "yaml":
            Path(code.partition("\n")[0].removeprefix("# ")).write_text(code, encoding="utf-8")
        else:
            for line in code.replace("\\\n", "").splitlines():
                _, command, *flags = shlex.split(line.partition(" > ")[0], comments=True)
                assert main([command, *flags, *["--max_steps", "2"] * (command in (*commands.ROWS, "distill"))]) == 0
    return namespace["rewards"].tolist() if page == ON_RANKS else None


@pytest.fixture
def model():
    Path("examples").symlink_to(launching.ROOT / "examples")
    return tiny.saved(
        tiny.language_model(max_position_embeddings=2048),
        text_tokenizer=tiny.tokenizer(chat_template=agents.template()),
    )


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page) and page != ON_RANKS])
def test_a_pages_snippets_run_and_save_a_model(page, model):
    run_page(page, model)
    assert [file for file in Path().rglob("*.safetensors") if file.parts[0] != model]


@pytest.mark.launch
@pytest.mark.exhaustive
def test_the_snippets_for_several_processes_run_on_two(model):
    ((first, second),) = backends.on_ranks("zero3", [partial(run_page, ON_RANKS, model)])
    assert len(first) == 2
    assert first == second


@pytest.mark.parametrize("page", GUIDES)
def test_a_guide_has_no_code_that_goes_untested(page):
    assert snippets(page)
    others = {kind for kind, code in blocks(page) if not is_snippet(kind, code)} - {"text", "json"}
    assert others == ({"bash"} if page == "docs/guides/cluster.md" else set())  # `test_slurm.py` runs that one.


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"^```.*?^```", "", text_of(page), flags=re.DOTALL | re.MULTILINE)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = (launching.ROOT / page).parent / path if path else launching.ROOT / page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", text_of(target), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
