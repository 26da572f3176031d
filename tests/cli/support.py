"""Runs the command line in this process, as a user would from a folder of their own."""

import json
import sys
from typing import NamedTuple

import pytest

from penlight.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str


class Cli:
    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *words):
        self._capsys.readouterr()
        return Result(main([str(word) for word in words]), *self._capsys.readouterr())

    def json(self, *words):
        result = self(*words, "--json")
        assert result.status == 0, result.err or result.out
        return json.loads(result.out)

    def refusal(self, *words, status=2):
        """What is printed, which must hold one message."""
        result = self(*words)
        assert (result.status, result.out) == (status, ""), result
        assert result.err.count("error: ") == 1
        assert "Traceback" not in result.err
        assert "fault in Penlight" not in result.err
        return result.err


@pytest.fixture(name="cli")
def cli_fixture(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("DISABLE_SAFETENSORS_CONVERSION", "1")  # so that it is unset afterwards
    before = set(sys.modules)
    yield Cli(capsys)
    for name in set(sys.modules) - before:
        if str(tmp_path) in str(vars(sys.modules[name]).get("__file__")):
            del sys.modules[name]
