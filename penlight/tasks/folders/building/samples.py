"""The inputs on which a folder is checked. `data/README.md` says where they come from."""

from pathlib import Path

SPEECH, PHOTO = (Path(__file__).parent / "data" / name for name in ("speech.flac", "cat.jpg"))
