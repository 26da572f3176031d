"""`penlight llm`, run as a user would."""

import json
import subprocess
import sys

import pytest

from tests.llm import tiny


def penlight_llm(*arguments, typed=""):
    command = [sys.executable, "-m", "penlight", "llm", *map(str, arguments)]
    return subprocess.run(command, input=typed, capture_output=True, encoding="utf-8")


@pytest.mark.slow
def test_chat_remembers_turns_until_reset(folder, exported):
    def reply(*turns):
        roles = ("system", "user", "assistant", "user")
        messages = [{"role": role, "content": text} for role, text in zip(roles, ("S", *turns), strict=False)]
        return exported.generate(messages, max_new_tokens=6).text()

    typed = "Hi\n\nMore\n/reset\nMore\n/exit\nunread\n"
    result = penlight_llm("chat", folder, "--system", "S", "--max-new-tokens", 6, "--json", typed=typed)

    replies = [turn["text"] for turn in json.loads(result.stdout)["replies"]]
    assert replies == [reply("Hi"), reply("Hi", reply("Hi"), "More"), reply("More")]


@pytest.mark.slow
def test_generate_streams_without_control_characters_and_reports_a_full_cache(folder, exported):
    result = penlight_llm("generate", folder, "-", "--raw", "--temperature", 9, "--seed", 1, typed="Once")

    text = exported.generate("Once", chat=False, temperature=9, seed=1).text()
    assert any(ord(c) < 9 for c in text) and not any(ord(c) < 9 for c in result.stdout)
    assert [c for c in result.stdout if c.isupper()] == [c for c in text if c.isupper()]
    assert result.stderr == "The reply was cut short, as the cache of 96 tokens is full.\n"


@pytest.mark.slow
def test_a_prompt_that_is_too_long_gets_one_message(folder):
    result = penlight_llm("chat", folder, typed="x" * 200)

    assert result.returncode == 2
    assert "the cache holds 96" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.slow
def test_export_takes_a_saved_model_and_prints_only_its_result(llama, tmp_path):
    source, target = tmp_path / "source", tmp_path / "out"
    llama.save_pretrained(source)
    tiny.tokenizer().save_pretrained(source)

    result = penlight_llm("export", source, "-o", target, "--prefill-lengths", 8, "--cache-length", 32)

    assert (result.returncode, result.stderr) == (0, "")
    assert f"Wrote {target / 'model.litertlm'}" in result.stdout
    assert "cache holds 32" in penlight_llm("generate", target, "x" * 40).stderr
