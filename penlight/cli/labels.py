"""`--labels`: the names of classes from a text, CSV or JSON file."""

from __future__ import annotations

import ast
import csv
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from penlight.cli import text
from penlight.errors import UsageError

Labels = list[str] | dict[int, str]

_NAME_COLUMNS = (
    "display_name",
    "name",
    "class_name",
    "label_name",
    "category_name",
    "label",
    "labels",
    "class",
    "category",
)
_INDEX_COLUMNS = ("index", "idx", "id", "class_id", "label_id", "category_id", "class_index", "label", "class", "")
_LISTS = ("id2label", "labels", "label_names", "names", "classes", "class_names", "categories", "label2id")
_NUMBERED = re.compile(r"(\d+)(?:\s*[:,;=|]\s*|[.)]?\s+)(\S.*)")


def _is_index(value: object) -> bool:
    return re.fullmatch(r"[0-9]{1,6}(\.0)?", str(value).strip()) is not None


def _indexed(pairs: Iterable[tuple[object, object]], path: str) -> dict[int, str]:
    found: dict[int, str] = {}
    for index, name in pairs:
        if not _is_index(index):
            raise UsageError(f"{path} gives {name!r} the index {index!r}, which is no whole number.")
        if found.setdefault(number := int(float(str(index))), str(name)) != str(name):
            raise UsageError(f"{path} gives the index {number} to both {found[number]!r} and {name!r}.")
    return found


def _from_json(value: object, path: str) -> Labels:
    if isinstance(value, dict):
        if lists := [key for key in _LISTS if isinstance(value.get(key), list | dict)]:
            return _from_json(value[lists[0]], path)
        if all(map(_is_index, value)):  # ImageNet's own file has [synset, name]
            return _indexed(((key, x[-1] if isinstance(x, list) and x else x) for key, x in value.items()), path)
        if all(map(_is_index, value.values())):
            return _indexed(((index, name) for name, index in value.items()), path)
    elif isinstance(value, list) and all(isinstance(item, str | int) for item in value):
        return list(map(str, value))
    elif isinstance(value, list) and all(isinstance(item, dict) for item in value):
        header = list(value[0])
        return _from_rows([header, *([str(item.get(key, "")) for key in header] for item in value)], path)
    raise UsageError(f'{path} holds no labels. Give a list of names, or an object such as {{"0": "cat"}}.')


def _key(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().casefold())


def _from_rows(rows: Sequence[Sequence[str]], path: str) -> Labels:
    width = max(map(len, rows))
    rows = [[cell.strip() for cell in row] + [""] * (width - len(row)) for row in rows]
    headers = [n for n, row in enumerate(rows[: text.TITLE_ROWS]) if _is_header(row)]
    header = [_key(cell) for cell in rows[headers[0]]] if headers else []
    body = [row for row in rows[headers[0] + 1 :] if row != rows[headers[0]]] if headers else rows
    used = [n for n in range(width) if any(row[n] for row in body)]
    numbers = [n for n in used if all(_is_index(row[n]) for row in body if row[n])]
    words = [n for n in used if n not in numbers]
    named = (
        [n for name in _NAME_COLUMNS for n in words if header[n : n + 1] == [name]]
        or words
        or (used if len(used) == 1 and not header[1:] else [])
    )
    if len(body) == 1 and not headers and len(words) > 1:
        return [body[0][n] for n in used]
    if not named or (len(named) > 1 and not set(header) & set(_NAME_COLUMNS)):
        raise UsageError(f"It is unclear which column of {path} has the labels. Give it the header 'label'.")
    indices = [n for name in _INDEX_COLUMNS for n in numbers if header[n : n + 1] == [name]] if header else numbers
    if nameless := [row for row in body if not row[named[0]]]:
        raise UsageError(f"A row of {path} has no label: {','.join(nameless[0])[:60]!r}.")
    if indices and indices[0] != named[0]:
        return _indexed(((row[indices[0]], row[named[0]]) for row in body), path)
    return [row[named[0]] for row in body]


def _is_header(row: Sequence[str]) -> bool:
    return any(_key(cell) in _NAME_COLUMNS for cell in row) and not any(map(_is_index, row))


def _from_table(content: str, path: str) -> Labels:
    """The separator is the one that splits the most rows."""
    delimiters, content = text.delimiters_of(content)
    readings = [[*text.rows(content, delimiter)] for delimiter in delimiters]
    rows = max(readings, key=lambda found: sum(len(row) > 1 for row in found))
    if len(rows) > 1 and 2 * sum(len(row) > 1 for row in rows) <= len(rows):  # one column, in which commas are text
        rows = [*text.rows(content, "\x1f")]
    return _from_rows(rows, path) if rows else []


def _from_lines(content: str, path: str) -> Labels:
    lines = [line.strip() for line in content.split("\n") if line.strip()]
    if len(lines) == 1:
        return _from_table(content, path)
    numbered = [found.groups() for line in lines if (found := _NUMBERED.fullmatch(line))]
    indices = {int(index) for index, _ in numbered}
    # "1 euro" and "2 euro" are names.
    counts = len(indices) == len(lines) and min(indices, default=2) < 2 and max(indices) < 2 * len(lines)
    return _indexed(numbered, path) if counts and len({name for _, name in numbered}) > 1 else lines  # type: ignore[arg-type]


def read_labels(path: str, encoding: str | None = None) -> Labels:
    content, suffix = text.read_text(path, encoding).strip("\n "), Path(path).suffix.lower()
    try:
        if suffix == ".json":
            labels = _from_json(json.loads(content), path)
        elif content[:1] + content[-1:] in ("{}", "[]"):  # as Python prints them
            labels = _from_json(ast.literal_eval(content), path)
        else:
            labels = (_from_table if suffix in (".csv", ".tsv") else _from_lines)(content, path)
    except UsageError:
        raise
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError, csv.Error) as error:
        raise UsageError(f"{path} cannot be read: {error}.") from None
    if not labels:
        raise UsageError(f"{path} holds no labels. Put one on each line.")
    return labels
