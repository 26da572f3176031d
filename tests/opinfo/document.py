"""Rewrites the tables of docs/ops.md from the lists that the tests use: `python -m tests.opinfo.document`."""

import re
from pathlib import Path

from tests.models.architectures import FAMILIES
from tests.opinfo import gaps

PAGE = Path(__file__).parents[2] / "docs" / "ops.md"


def _code(names):
    return ", ".join(f"`{name}`" for name in names)


def _gap_table(dynamic):
    rows = ["| OpInfo entries | Types | Why |", "|---|---|---|"]
    for gap in gaps.GAPS:
        if gap.only_dynamic == dynamic:
            dtypes = "all" if gap.dtypes == gaps.EVERY_DTYPE else ", ".join(gap.dtypes)
            rows.append(f"| {_code(gap.names.split())} | {dtypes} | {gap.reason} |")
    return "\n".join(rows)


def generated(page):
    """The page with each part between `<!-- name -->` and `<!-- end -->` made anew."""
    families = [f"| {task} | {', '.join(a.name for a in members)} |" for task, members in FAMILIES.items()]
    parts = {
        "gaps": _gap_table(dynamic=False),
        "dynamic gaps": _gap_table(dynamic=True),
        "not exported": _code(gaps.NOT_EXPORTED) + ".",
        "architectures": "\n".join(["| Task | Architectures |", "|---|---|", *families]),
    }
    return re.sub(
        r"(?s)<!-- ([a-z ]+) -->.*?<!-- end -->", lambda m: f"<!-- {m[1]} -->\n{parts[m[1]]}\n<!-- end -->", page
    )


if __name__ == "__main__":
    PAGE.write_text(generated(PAGE.read_text()))
