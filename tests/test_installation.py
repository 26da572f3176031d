"""Which TensorFlow an installation asks for."""

import json
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.full(shard="files")
@pytest.mark.parametrize("present", [None, "tensorflow", "tensorflow-cpu", "tf-nightly"])
def test_pip_asks_for_the_tensorflow_that_is_there(present, tmp_path):
    home, source = tmp_path / "venv", tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "tests", "out", "*.egg-info"))
    subprocess.run([sys.executable, "-m", "venv", home], check=True)
    paths = sysconfig.get_paths("venv", {"base": str(home), "platbase": str(home)})
    if present:
        (record := Path(paths["purelib"], f"{present.replace('-', '_')}-2.21.0.dist-info")).mkdir()
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {present}\nVersion: 2.21.0\n")

    command = [Path(paths["scripts"], "pip"), "install", "--quiet", "--dry-run", "--no-deps", "--report", "-", source]
    report = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)

    asked = [line for line in report["install"][0]["metadata"]["requires_dist"] if line.startswith(("tensorf", "tf-"))]
    assert [line.partition("<")[0] for line in asked] == [present or "tensorflow"]
