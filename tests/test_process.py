"""What Penlight does to the process around it: nothing."""

import concurrent.futures
import hashlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import penlight
from penlight.support.isolation import CrashError, call_isolated
from penlight.tf_integration import client
from tests.support import assert_close, check

ROOT = Path(__file__).parent.parent

SCRIPT = """
import gc, hashlib, logging, os, sys, warnings
import torch
import penlight

def snapshot():
    logs = list(logging.root.handlers), logging.root.level
    return dict(os.environ), logs, gc.get_threshold(), torch.get_rng_state().tolist()

torch.manual_seed(0)
layer, x = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 5, 8)
shapes = ({0: torch.export.Dim("batch"), 1: torch.export.Dim.AUTO},)
torch.export.export(torch.nn.ReLU(), (x,))  # torch's own first use sets a variable
before = snapshot()
edge = penlight.convert(layer, x, dynamic_shapes=shapes)
assert not {"tensorflow", "jax"} & sys.modules.keys()
if sys.argv[1:]:
    assert penlight.compare(layer, x)
    assert not sys.modules["jax"].config.jax_enable_x64
assert snapshot() == before
from penlight.tf_integration import client
print(hashlib.sha256(edge.model_content()).hexdigest(), client.start().process.pid, flush=True)
os._exit(0)
"""


def python(*arguments, cwd=ROOT, **variables):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **variables}
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=cwd, env=environment)


def is_running(pid):
    status = Path(f"/proc/{pid}/stat")
    return status.exists() and status.read_text().rpartition(") ")[2][:1] != "Z"


def test_importing_and_loading_need_no_heavy_library():
    check = "import sys, penlight; penlight.load; assert not {'torch', 'tensorflow', 'jax'} & sys.modules.keys()"
    assert python("-c", check).stderr == ""


@pytest.mark.slow
def test_a_script_converts_silently_to_the_same_bytes_and_its_worker_ends_with_it(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "h5py.py").write_text("raise SystemExit('the worker imported a file of the user')")

    runs = [python("script.py", cwd=tmp_path, PYTHONHASHSEED="1")]
    (tmp_path / "h5py.py").unlink()
    runs.append(python("script.py", "compare", cwd=tmp_path, PYTHONHASHSEED="2"))

    assert [run.stderr for run in runs] == ["", ""]
    (first, _), (second, worker) = (run.stdout.split() for run in runs)
    assert first == second
    assert len(first) == len(hashlib.sha256().hexdigest())
    for _ in range(300):
        time.sleep(0.1 * is_running(worker))
    assert not is_running(worker)


@pytest.mark.slow
def test_a_crash_in_the_converter_is_an_error_and_the_next_conversion_works():
    check(nn.ReLU(), torch.randn(2))
    process = client.start().process
    process.send_signal(signal.SIGSTOP)  # so that the request is under way when the crash comes
    threading.Timer(1, lambda: (process.send_signal(signal.SIGSEGV), process.send_signal(signal.SIGCONT))).start()

    with pytest.raises(penlight.ConverterError, match=r"crashed \(exit status -11\)"):
        client.convert(b"", [], [])
    check(nn.ReLU(), torch.randn(2))


def test_conversions_from_several_threads_are_right():
    shared = nn.Linear(4, 4).eval()
    models = [shared, shared, nn.Linear(4, 2).eval(), nn.Sequential(shared, nn.GELU()).eval()]
    x = torch.randn(3, 4)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        edges = list(pool.map(lambda model: penlight.convert(model, x), models))

    for edge, model in zip(edges, models, strict=True):
        assert_close(edge(x), model(x))


def test_calls_from_several_threads_are_right():
    model = nn.Linear(64, 64).eval()
    edge = penlight.convert(model, torch.randn(2, 64), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    inputs = [torch.randn(1 + i % 7, 64) for i in range(200)]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(edge, inputs)), [model(x) for x in inputs])


@pytest.mark.full(shard="files")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_converts_once_installed_outside_the_checkout(source, tmp_path):
    subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path / "clone"], check=True)
    requirement = f"git+{(tmp_path / 'clone').as_uri()}"
    if source == "wheel":
        assert python("-m", "build", "--wheel", "--outdir", tmp_path, tmp_path / "clone").returncode == 0
        (requirement,) = tmp_path.glob("*.whl")
    assert python("-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", requirement).returncode == 0

    script = "import penlight as p, torch; print(p.__file__, p.convert(torch.nn.Linear(2, 2), torch.ones(2)).report)"
    run = python("-c", script, cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))

    assert str(tmp_path / "site") in run.stdout
    assert "FULLY_CONNECTED 1" in run.stdout


FORKS = """
import os, signal, sys, threading, time
import torch
import penlight

inside, x = threading.Event(), torch.ones(2)

def slow(x):
    inside.set()
    time.sleep(float(sys.argv[1]) if torch.compiler.is_exporting() else 0)
    return x + 1

(thread := threading.Thread(target=lambda: print(penlight.convert(slow, x)(x), flush=True))).start()
inside.wait()
if (child := os.fork()) == 0:
    signal.alarm(120)
    print(penlight.convert(lambda x: x * 3, x)(x), flush=True)
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
thread.join()
"""


@pytest.mark.parametrize(
    "seconds", [pytest.param(1, marks=pytest.mark.slow), pytest.param(15, marks=pytest.mark.full(shard="files"))]
)
def test_a_fork_converts_while_its_parent_is_converting(seconds):
    run = python("-c", FORKS, str(seconds))

    assert sorted(run.stdout.splitlines()) == ["[2. 2.]", "[3. 3.]"], run.stderr


def test_an_isolated_call_gives_its_result_its_error_its_crash_or_its_timeout():
    assert call_isolated(divmod, 7, 2) == (3, 1)
    with pytest.raises(ZeroDivisionError):
        call_isolated(divmod, 7, 0)
    with pytest.raises(CrashError, match="exit status 3"):
        call_isolated(os._exit, 3, timeout=60)
    with pytest.raises(CrashError, match=r"within 0\.2 s"):
        call_isolated(time.sleep, 60, timeout=0.2)
