"""`hf-rlhf env`."""

import configparser
import re
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from accelerate.commands.config.config_args import default_yaml_config_file, hf_cache_home

from hf_rlhf_trainers import __version__
from hf_rlhf_trainers.cli import main

from .. import launching

SECRET = "hf_madeUpForThisTest"


@pytest.fixture
def config_file(monkeypatch):
    monkeypatch.setenv("HF_HOME", "home")
    monkeypatch.setenv("HF_TOKEN", SECRET)
    file = "home" / Path(default_yaml_config_file).relative_to(hf_cache_home)
    file.parent.mkdir(parents=True)
    return file


@pytest.fixture
def report(capsys, config_file):
    def run():
        assert main(["env"]) == 0
        out = capsys.readouterr().out
        assert SECRET not in out
        return dict(re.findall(r"^  - (.*?): (.*)", out, re.MULTILINE))

    return run


def test_every_dependency_and_extra_has_its_version(report):
    facts, setup = report(), configparser.ConfigParser()
    setup.read(launching.ROOT / "setup.cfg")
    extras = setup["options.extras_require"]
    listed = [setup["options"]["install_requires"], *(extras[name] for name in extras if name not in ("dev", "docs"))]
    assert set(re.findall(r"^[\w-]+", "\n".join(listed), re.MULTILINE)) <= facts.keys()
    assert (facts["hf-rlhf-trainers"], facts["transformers"]) == (__version__, transformers.__version__)
    assert facts["torch"].partition("+")[0] == torch.__version__.partition("+")[0]
    assert (facts["default_config.yaml"], "CPU" in facts) == ("not found", True)


def test_the_accelerate_config_is_shown_without_addresses_paths_or_secrets(report, config_file):
    settings = yaml.safe_load((launching.ROOT / "examples/accelerate/fsdp2.yaml").read_text())
    private = {"main_process_ip": f"{SECRET}.example", "commands": [f"export HF_TOKEN={SECRET}"]}
    config_file.write_text(yaml.safe_dump(settings | private | {"deepspeed_config": {"deepspeed_hostfile": SECRET}}))
    facts = report()
    assert (facts["distributed_type"], facts["fsdp_config.fsdp_version"]) == ("FSDP", "2")
    assert facts["main_process_ip"] == "(hidden)"


def test_a_damaged_accelerate_config_is_not_quoted(report, config_file):
    config_file.write_text(f"token: [{SECRET}")
    assert report()["default_config.yaml"] == "not a valid config"


@pytest.mark.launch
def test_the_report_is_complete_when_packages_cannot_be_imported():
    for package in ("torch", "transformers", "accelerate", "datasets", "peft", "numpy", "deepspeed"):
        Path(f"{package}.py").write_text("raise OSError('a library is missing')")  # `-m` looks here first.
    out = launching.run("-m", "hf_rlhf_trainers", "env")
    assert f"transformers: {transformers.__version__}" in out
    assert "- Devices\n  - error: OSError: a library is missing\n- accelerate config" in out
