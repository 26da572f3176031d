"""Whatever is wrong with our metadata, `load` says so, or the file still works."""

import contextlib
import copy
import io
import json
import re
from pathlib import Path

import numpy as np
import pytest

import penlight
from penlight.flatbuffer.reader import read_metadata, read_model
from penlight.flatbuffer.writer import write_model

CONTENT = (Path(__file__).parents[1] / "stored" / "format_1.bin").read_bytes()
DOCUMENT = json.loads(bytes(read_metadata(CONTENT)["penlight"]))
REMOVED = object()


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


def with_entry(pattern, data):
    model, output = read_model(CONTENT), io.BytesIO()
    (entry,) = [entry for entry in model.metadata if re.fullmatch(pattern, entry.name.decode())]
    model.buffers[entry.buffer].data = data
    write_model(model, output)
    return output.getvalue()


def changed(path, value):
    part = document = copy.deepcopy(DOCUMENT)
    for key in path[:-1]:
        part = part[key]
    if value is REMOVED:
        del part[path[-1]]
    else:
        part[path[-1]] = value
    return with_entry("penlight", json.dumps(document).encode())


@pytest.mark.slow
@pytest.mark.parametrize(
    "value",
    [REMOVED, None, "other", 7, [], ["//", 1, 0], {"a": 1}],
    ids=lambda value: "removed" if type(value) is object else repr(value),
)
def test_no_change_to_the_metadata_gives_a_raw_error(value):
    for path in list(places(DOCUMENT))[1:]:
        try:
            edge = penlight.load(changed(path, value))
        except penlight.ModelFileError:
            continue
        with contextlib.suppress(penlight.InputError):  # it may now describe another call
            assert edge({"ids": np.array([1, 2, 3]), "gain": 2}) is not None, path


def test_a_missing_output_is_named():
    with pytest.raises(penlight.ModelFileError, match=r"metadata .* damaged: it names the outputs \['gone'"):
        penlight.load(changed(("signatures", 0, "outputs", 0, "name"), "gone"))


def test_an_initial_state_of_the_wrong_size_is_refused():
    with pytest.raises(penlight.ModelFileError, match="initial value"):
        penlight.load(with_entry("penlight/state/.*", b"abc"))
