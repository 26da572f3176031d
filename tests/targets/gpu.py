"""Runs files on LiteRT's real GPU accelerator. Without a GPU, Mesa's software Vulkan driver will do.

The accelerator can abort its process, so it gets one of its own: `python -m tests.targets.gpu JOBS RESULTS`.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

ROOT = Path(__file__).parents[2]


class Verdict(NamedTuple):
    accepted: bool
    """Whether the accelerator took the whole model."""
    outputs: dict | None
    log: str


def driver_environment():
    """The environment with a Vulkan driver: the caller's own, or the one that `.ci/run` installs. Else None."""
    if "VK_ICD_FILENAMES" in os.environ:
        return dict(os.environ)
    prefix = ROOT / ".venv-vulkan"
    if not (drivers := sorted(prefix.glob("share/vulkan/icd.d/lvp_icd.*.json"))):
        return None
    return {
        **os.environ,
        "VK_ICD_FILENAMES": str(drivers[0]),
        "PENLIGHT_VULKAN_LOADER": str(prefix / "lib/libvulkan.so.1"),
    }


def try_on_gpu(jobs):
    """Each job is a path and its inputs by name, or None to compile it only."""
    verdicts = []
    with tempfile.TemporaryDirectory() as folder:
        job_file, result_file = Path(folder, "jobs"), Path(folder, "results")
        while len(verdicts) < len(jobs):
            job_file.write_bytes(pickle.dumps(jobs[len(verdicts) :]))
            result_file.write_bytes(b"")
            command = [sys.executable, "-m", "tests.targets.gpu", job_file, result_file]
            ended = subprocess.run(command, cwd=ROOT, env=driver_environment(), capture_output=True, text=True)
            logs = ended.stderr.split("\0")
            with result_file.open("rb") as results:
                while results.peek():
                    verdicts.append(Verdict(*pickle.load(results), logs.pop(0)))
            if ended.returncode and len(verdicts) < len(jobs):
                verdicts.append(Verdict(False, None, f"{logs[0]}\nThe process ended with {ended.returncode}."))
    return verdicts


def _run(path, inputs):
    from ai_edge_litert.compiled_model import CompiledModel
    from ai_edge_litert.gpu_options import GpuOptions
    from ai_edge_litert.hardware_accelerator import HardwareAccelerator
    from ai_edge_litert.options import Options

    options = Options(hardware_accelerators=HardwareAccelerator.GPU, gpu_options=GpuOptions(enforce_f32=True))
    try:
        model = CompiledModel.from_file(str(path), options=options)
    except RuntimeError:
        return False, None
    if inputs is None or not model.is_fully_accelerated():
        return model.is_fully_accelerated(), None
    (signature,) = model.get_signature_list()
    sources = {name: model.create_input_buffer_by_name(signature, name) for name in inputs}
    details = model.get_output_tensor_details(signature)
    results = {name: model.create_output_buffer_by_name(signature, name) for name in details}
    for name, array in inputs.items():
        sources[name].write(array.astype(model.get_input_tensor_details(signature)[name]["dtype"]))
    model.run_by_name(signature, sources, results)
    return True, {
        name: np.array(results[name].read(int(np.prod(detail["shape"])), np.dtype(detail["dtype"]).type)).reshape(
            detail["shape"]
        )
        for name, detail in details.items()
    }


if __name__ == "__main__":
    if loader := os.environ.get("PENLIGHT_VULKAN_LOADER"):
        import ctypes

        ctypes.CDLL(loader)
    with open(sys.argv[2], "wb", buffering=0) as results:
        for job in pickle.loads(Path(sys.argv[1]).read_bytes()):
            results.write(pickle.dumps(_run(*job)))
            os.write(2, b"\0")
