"""Writes penlight/targets/runtime_versions.json from the installed TensorFlow's own table. Linux only.

Run it after moving to a newer TensorFlow.
"""

import ctypes
import json
from pathlib import Path

import tensorflow as tf

from penlight.flatbuffer.names import OPERATOR_NAMES

TABLE = Path(__file__).resolve().parent.parent / "penlight" / "targets" / "runtime_versions.json"
FIND = "_ZN6tflite30FindMinimumRuntimeVersionForOpB5cxx11ENS_15BuiltinOperatorEi"


class String(ctypes.Structure):
    """A short std::string, which holds its characters itself."""

    _fields_ = (("data", ctypes.c_void_p), ("size", ctypes.c_size_t), ("characters", ctypes.c_char * 16))


find = getattr(ctypes.CDLL(str(Path(tf.__file__).with_name("libtensorflow_cc.so.2"))), FIND)
find.restype = String
rows = []
for code, name in sorted(OPERATOR_NAMES.items(), key=lambda item: item[1]):
    releases = {str(version): find(code, version).characters.decode() for version in range(1, 40)}
    if known := {version: release for version, release in releases.items() if release}:
        rows.append(f"{json.dumps(name)}: {json.dumps(known)}")
TABLE.write_text("{\n" + ",\n".join(rows) + "\n}\n")
