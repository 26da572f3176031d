"""Chooses the TensorFlow to depend on. All else is in pyproject.toml and requirements.txt.

TensorFlow is published under several names that install the same files, so that one overwrites another. Penlight
therefore asks for the one that the environment has already.
"""

import importlib.metadata
import site
import sys

import setuptools

OTHER_NAMES = ("tensorflow-cpu", "tf-nightly", "tf-nightly-cpu")


def is_installed(name: str) -> bool:
    # pip hides these folders from sys.path while it builds.
    folders = [*site.getsitepackages(), *([] if sys.prefix != sys.base_prefix else [site.getusersitepackages()])]
    return any(importlib.metadata.distributions(name=name, path=folders))


def requirement(line: str) -> str:
    if not line.startswith("tensorflow"):
        return line
    name = next(filter(is_installed, ("tensorflow", *OTHER_NAMES)), "tensorflow")
    return name if "nightly" in name else line.replace("tensorflow", name)


class Distribution(setuptools.Distribution):
    def parse_config_files(self, *args: object, **kwargs: object) -> None:
        super().parse_config_files(*args, **kwargs)
        self.install_requires = self.metadata.install_requires = [*map(requirement, self.install_requires)]


setuptools.setup(distclass=Distribution)
