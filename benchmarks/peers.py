"""Each peer lives in a venv of its own."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def peer_python(name: str, *requirements: str) -> Path:
    """The venv is made on first use."""
    python = ROOT / f".venv-{name}" / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
    return python
