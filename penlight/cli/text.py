"""Reads lines of text as editors, spreadsheets and data tools save them."""

from __future__ import annotations

import csv
import io
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import charset_normalizer

from penlight.cli.paths import existing_file
from penlight.errors import UsageError

MOST_BYTES = 256 << 20
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_UNMARKED = ["utf_16_le", "utf_16_be"]
_USUAL_COLUMNS = ("text", "sentence", "content", "prompt", "question", "review", "body")
_DOCUMENTS = (b"PK\x03\x04", b"%PDF", b"{\\rtf", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1")
TITLE_ROWS = 20


def _decode(content: bytes, path: str, encoding: str | None) -> str:
    if content.startswith(_DOCUMENTS):
        raise UsageError(f"{path} is a document, a spreadsheet or an archive. Save it as plain text or CSV.")
    allowed = _ENCODINGS + _UNMARKED if b"\0" in content else _ENCODINGS
    if encoding is None and (match := charset_normalizer.from_bytes(content, cp_isolation=allowed).best()) is not None:
        encoding = match.encoding
        if encoding == "cp1252":
            warnings.warn(f"{path} was read as Windows-1252. If it is not, give --encoding.", stacklevel=2)
    try:
        text = content.decode(encoding or "utf-8")
    except LookupError:
        raise UsageError(f"There is no encoding {encoding!r}. Give one such as utf-8 or shift_jis.") from None
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise UsageError(
            f"Line {line} of {path} is not {encoding or 'UTF-8'}. Save it as UTF-8, or give --encoding."
        ) from None
    text = text.rstrip("\x1a\0")  # how DOS and fixed-width exports end a file
    if text.count("\0") > 2 + len(text) // 1000:
        raise UsageError(f"{path} is not text. Give a .npz file, a folder of images or a text file.")
    return re.sub(r"\r+\n|\r", "\n", re.sub("[\0\ufeff]", "", text))


def _column(names: Sequence[str], wanted: str | None) -> int | None:
    plain = [name.strip().casefold() for name in names]
    candidates = _USUAL_COLUMNS if wanted is None else [wanted.strip().casefold()]
    return next((plain.index(name) for name in candidates if name in plain), None)


def _no_column(path: str, names: Sequence[str], wanted: str | None) -> UsageError:
    shown = ", ".join(repr(name[:30]) for name in names[:10])
    problem = f"has no column {wanted!r}" if wanted else "has several columns, and none is named 'text'"
    return UsageError(f"{path} {problem}. Choose one with --text-column. Its first row has: {shown}.")


def rows(text: str, delimiter: str) -> Iterator[list[str]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    return (row for row in reader if any(cell.strip() for cell in row))


def delimiters_of(text: str) -> tuple[str, str]:
    """The separators that a table may have, and the table without the line in which Excel declares one."""
    declared = re.match(r'"?sep=(.)"?\n', text)
    return (declared[1], text[declared.end() :]) if declared else ("\t,;|", text)


def _from_table(text: str, path: str, wanted: str | None) -> list[str]:
    delimiters, text = delimiters_of(text)
    headers = [
        (place, -len(row), delimiter, column)
        for delimiter in delimiters
        for place, row in zip(range(TITLE_ROWS), rows(text, delimiter), strict=False)
        if (column := _column(row, wanted)) is not None
    ]
    if not headers:
        found = max(
            ([*rows(text, delimiter)] for delimiter in delimiters), key=lambda table: min(map(len, table), default=0)
        )
        if wanted or (found and min(map(len, found)) > 1):
            raise _no_column(path, found[0] if found else [], wanted)
        return [row[0] for row in found]
    place, width, delimiter, column = min(headers)
    header, *body = [*rows(text, delimiter)][place:]
    if body and body[-1][-1].endswith("\n") and not text.rstrip().endswith('"'):
        raise csv.Error("it ends inside a cell")
    if width == -1:
        return [delimiter.join(row) for row in body if row != header]
    if wide := [row for row in body if any(cell.strip() for cell in row[len(header) :])]:
        raise UsageError(
            f"A row of {path} has more cells than its header: {delimiter.join(wide[0])[:80]!r}. Quote them."
        )
    return [row[column] for row in body if len(row) > column and row != header]


def _json_values(text: str, path: str) -> Iterator[Any]:
    """One document, or one on each line."""
    decoder, place, gap = json.JSONDecoder(), 0, re.compile(r"\s*")
    while (place := gap.match(text, place).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, place = decoder.raw_decode(text, place)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path} is not JSON: {error}.") from None
        yield from value if isinstance(value, list) else [value]


def _from_json(text: str, path: str, wanted: str | None) -> Iterator[str]:
    for number, value in enumerate(_json_values(text, path), 1):
        if isinstance(value, dict):
            column = 0 if len(value) == 1 and wanted is None else _column(list(value), wanted)
            if column is None:
                raise _no_column(path, list(value), wanted)
            value = [*value.values()][column]
        if not isinstance(value, str | None):
            raise UsageError(f"Record {number} of {path} is no text. Give strings, or objects with a 'text' key.")
        yield value or ""


def read_text(path: str, encoding: str | None) -> str:
    file = existing_file(path, "a text file")
    if file.stat().st_size > MOST_BYTES:
        raise UsageError(f"{path} is larger than {MOST_BYTES >> 20} MiB. A few hundred of its lines are enough.")
    return _decode(file.read_bytes(), path, encoding)


def read_texts(path: str, column: str | None = None, encoding: str | None = None) -> list[str]:
    """Each line of a text file, or one column of a table or of JSON records. Empty ones are left out."""
    text, suffix = read_text(path, encoding), Path(path).suffix.lower()
    if suffix in (".json", ".jsonl", ".ndjson"):
        found = list(_from_json(text, path, column))
    elif suffix in (".csv", ".tsv") or column is not None:
        try:
            found = _from_table(text, path, column)
        except csv.Error as error:
            raise UsageError(f"{path} is not a table: {error}. Look for a quotation mark that is left open.") from None
    else:
        found = text.split("\n")
    # JSON can spell half of a surrogate pair, which tokenizers refuse.
    if not (found := [line.strip().encode(errors="replace").decode() for line in found if line.strip()]):
        raise UsageError(f"{path} holds no text. Put one sample on each line.")
    return found
