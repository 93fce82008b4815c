"""The generated pages match the code, and the site's build notices a broken link."""

import runpy
import shutil
from pathlib import Path

import pytest
from mkdocs.commands.build import build
from mkdocs.config import load_config
from mkdocs.exceptions import Abort
from transformers import HfArgumentParser

import hf_rlhf_trainers

from .launching import ROOT


@pytest.fixture(scope="module")
def reference():
    return runpy.run_path(str(ROOT / "docs/scripts/reference.py"))


def test_the_generated_pages_are_up_to_date(reference):
    HfArgumentParser(hf_rlhf_trainers.SFTArguments)  # It changes the fields, which must not change the page.
    stale = [path.name for path, text in reference["pages"]().items() if path.read_text(encoding="utf-8") != text]
    assert not stale, "Run `make docs`, and commit the result."


def test_every_public_name_is_on_a_generated_page(reference):
    described = {name for names in reference["API"].values() for name in names}
    described |= {f"{kind}Arguments" for kind in reference["ARGUMENTS"]}
    assert set(hf_rlhf_trainers.__all__) <= described


def built(readme, guide="[Home](../../README.md#install)"):
    """A site with the real configuration, of a README, one guide and one example."""
    shutil.copytree(ROOT / "docs/scripts", "docs/scripts")
    shutil.copy(ROOT / "mkdocs.yml", ".")
    files = {
        "README.md": f"# Home\n\n## Install\n\n{readme}\n",
        "docs/guides/a.md": f"# Guide\n\n## Use `max_length` (or not)\n\n{guide}\n",
        "examples/run.py": 'print("```<script>[a](nowhere.md)")\n',
    }
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")
    build(load_config("mkdocs.yml", nav=["index.md", "guides/a.md"]))
    return {page.as_posix().removeprefix("build/site/"): page.read_text("utf-8") for page in Path().rglob("*.html")}


def test_the_readme_is_the_front_page_and_linked_source_files_are_pages():
    pages = built("[Guide](docs/guides/a.md#use-max_length-or-not), [all](examples) and `f[0](docs/guides/a.md)`")
    assert 'href="guides/a.html#use-max_length-or-not"' in pages["index.html"]
    assert 'href="source/examples.html"' in pages["index.html"]
    assert "f[0](docs/guides/a.md)" in pages["index.html"]
    assert 'href="../index.html#install"' in pages["guides/a.html"]
    assert 'href="examples/run.py.html"' in pages["source/examples.html"]
    assert "```&lt;script&gt;[a](nowhere.md)" in pages["source/examples/run.py.html"]


@pytest.mark.parametrize("target", ["docs/guides/b.md", "docs/guides/a.md#missing", "examples/missing.py", "#missing"])
def test_a_broken_link_fails_the_build(target):
    with pytest.raises(Abort, match="1 warnings in strict mode"):
        built(f"[Broken]({target})")
