"""Turns texts into tokens, within a model's limit."""

from __future__ import annotations

from collections.abc import Iterable

from tokenizers import Encoding, Tokenizer

from penlight.errors import InputError


def as_texts(texts: str | Iterable[str], name: str = "text") -> list[str]:
    found = list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str) else [texts]
    if not found or not all(isinstance(text, str) for text in found):
        raise InputError(f"{name} takes a string or a list of them, but is {texts!r:.80}.")
    try:
        "".join(found).encode()
    except UnicodeEncodeError as error:
        raise InputError(f"The text is not valid Unicode ({error.reason}). Check its encoding.") from error
    return found


def one_text(text: str) -> str:
    if not isinstance(text, str) or not text.strip():
        raise InputError(f"This model takes one text that is not empty, but got {text!r:.80}.")
    return as_texts(text)[0]


class Limited:
    """A tokenizer that refuses what the model has no positions for, or cuts it on request."""

    def __init__(self, tokenizer: Tokenizer, longest: int, usual: int | None = None) -> None:
        """`usual` is where the model's own library cuts a text."""
        self._whole, self._cutting, self._longest = tokenizer, Tokenizer.from_str(tokenizer.to_str()), int(longest)
        self._cutting.enable_truncation(int(usual or longest))

    def encode(self, text: str, pair: str | None, truncate: bool) -> Encoding:
        found = (self._cutting if truncate else self._whole).encode(text, pair)
        if len(found) > self._longest:
            raise InputError(
                f"The text {text[:40]!r}{'' if pair is None else ' with its pair'} has {len(found)} tokens, which is "
                f"beyond the model's limit of {self._longest}. Shorten it, or let --truncate (truncate=True) cut it."
            )
        if not len(found):
            raise InputError("A text is empty, and gives this model no token. Leave it out.")
        return found
