"""The examples in the README, the docs and samples/ run as they stand."""

import io
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.folders import speak
from penlight.cli.parser import build_parser
from tests.cli.support import cli_fixture  # noqa: F401
from tests.tasks.support import photo

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """A block fenced as `py` is a fragment, and is not run."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_a_pages_examples_run_from_top_to_bottom(page, tmp_path, monkeypatch):
    script = tmp_path / "example.py"
    script.write_text("\n".join(examples(page)))
    monkeypatch.chdir(tmp_path)

    assert runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def commands(page, fences="sh"):
    """A block fenced as `console` needs the reader's own files or a large model, and is only parsed."""
    blocks = re.findall(rf"^```(?:{fences})\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    lines = "".join(blocks).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("penlight ")]


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_a_pages_commands_parse(page):
    assert all(build_parser().parse_args(words).run for words in commands(page, "sh|console"))


@pytest.mark.full(shard="apps")
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_a_pages_commands_run_from_top_to_bottom(page, cli, monkeypatch):
    Path("photos").mkdir()
    for name in ("astronaut", "chelsea", "coffee", "rocket"):
        photo(name, f"photos/{name}.png")
    photo("chelsea", "cat.png")
    photo("astronaut", "street.jpg")
    speak("Good morning.", Path("speech.wav"))
    monkeypatch.setattr(sys, "stdin", io.StringIO("Name a colour.\n"))
    monkeypatch.setattr("socketserver.BaseServer.serve_forever", lambda _: None)  # as if the demo were ended at once

    for words in commands(page):
        result = cli(*words)
        assert result.status == 0, (words, result.err or result.out)


def run_sample(name, folder):
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    ended = subprocess.run(
        [sys.executable, ROOT / "samples" / name], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


@pytest.mark.slow
def test_the_demo_sees_a_cat_and_its_file_runs_with_litert_alone(tmp_path):
    assert re.search(r"(?s)parity +ok.*shows: .*cat", run_sample("resnet50.py", tmp_path))
    assert "output logits float32 (1, 1000)" in run_sample("run_with_litert.py", tmp_path)


@pytest.mark.full(shard="files")
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("learn_on_device.py", r"Accuracy: [89]\d.*% in a file of 11.* [89]\d.*% in PyTorch"),
        ("minilm.py", r"0\.[4-9]\d  Knead"),
        ("tensorflow_parity.py", r"TensorFlow vs PyTorch.* ok"),
        ("whisper.py", r"(?s)Language: en.* s: .*Thank you very much"),
    ],
)
def test_a_sample_prints_what_it_promises(name, expected, tmp_path):
    assert re.search(expected, run_sample(name, tmp_path))
