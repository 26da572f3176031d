"""A summary as one HTML page that needs no script, font or network."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import jinja2

from penlight.inspection import wording

_WIDTH, _HEIGHT = 1000, 200


def _outline(live: Sequence[int]) -> str:
    """The points of a step chart. Where there are more ops than points, each shows the highest of its ops."""
    stride = -(-len(live) // _WIDTH)
    levels = [max(live[start : start + stride]) for start in range(0, len(live), stride)]
    width, top = _WIDTH / len(levels), max(*levels, 1)
    steps = (
        f"{(place + edge) * width:.1f},{_HEIGHT * (1 - level / top):.1f}"
        for place, level in enumerate(levels)
        for edge in (0, 1)
    )
    return f"0,{_HEIGHT} {' '.join(steps)} {_WIDTH},{_HEIGHT}"


def render_page(summary: Mapping[str, Any]) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(file=summary, title=os.path.basename(summary["file"]), say=wording, outline=_outline)
