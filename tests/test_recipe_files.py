"""Recipes as people and tools edit them."""

import json

import pytest

from penlight import ModelFileError, Recipe


def test_sorting_the_keys_does_not_change_the_order_of_rules(tmp_path):
    Recipe("int4", {"z.*": "float", "a": "fp16", "*": "int4"}).save(path := tmp_path / "recipe.json")
    path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True), "utf-8-sig")

    assert list(Recipe.load(path).layers) == ["z.*", "a", "*"]


def test_version_1_keeps_the_order_of_its_object(tmp_path):
    stored = {"format": "penlight-recipe", "version": 1, "scheme": "int4", "layers": {"z": "float", "a": "fp16"}}
    (path := tmp_path / "recipe.json").write_text(json.dumps(stored))

    assert list(Recipe.load(path).layers.items()) == [("z", "float"), ("a", "fp16")]


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ('"version": 2,\n"scheme": "int4",\n\n}', "line 3, column 17, .* trailing comma"),
        ('"version": 2\n"scheme": "int4"}', "line 3, .* Expecting ','"),
        ('"scheme": "int4"}', "version"),
        ('"version": 2, "scheme": "int4", "layers": {"a": "float"}}', "list of pairs"),
        ('"version": 2, "scheme": "int4", "blocksize": 64}', "blocksize"),
    ],
)
def test_a_mistake_is_named(rest, message, tmp_path):
    (path := tmp_path / "recipe.json").write_text('{"format": "penlight-recipe",\n' + rest)

    with pytest.raises(ModelFileError, match=message):
        Recipe.load(path)
