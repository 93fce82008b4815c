"""Fails unless every dependency that declares a minimum version is installed at just that version.

vLLM is left out, since it is tested in an environment of its own.
"""

import configparser
from importlib.metadata import version
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

if __name__ == "__main__":
    (setup := configparser.ConfigParser()).read(Path(__file__).parents[1] / "setup.cfg")
    extras = (lines for name, lines in setup["options.extras_require"].items() if name not in ("dev", "vllm"))
    for requirement in map(Requirement, "\n".join([setup["options"]["install_requires"], *extras]).split()):
        for minimum in requirement.specifier:
            installed = Version(version(requirement.name)).public
            assert Version(installed) == Version(minimum.version), f"{requirement} is tested at {installed}"
