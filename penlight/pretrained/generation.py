"""A stream of generated text."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Literal

from tokenizers import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Generation(Iterator[str]):
    """Yields text as the model writes it. Get one from `LanguageModel.generate`."""

    def __init__(
        self,
        next_token: Callable[[list[int]], int],
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        *,
        limit: int | None,
        room: int,
        stop: Sequence[str],
        stop_tokens: Collection[int],
    ) -> None:
        self.tokens: list[int] = []
        """The tokens generated so far, without a stop token."""
        self.finish_reason: Literal["stop", "length", "cache"] | None = None
        """Once it has ended: at a stop token or string, at `max_new_tokens`, or with the cache full."""
        self._pieces: list[str] = []
        tokens = self._generate(next_token, list(prompt), limit, room, stop_tokens)
        self._stream = self._until(_decode(tokenizer, prompt, tokens), stop)

    def __next__(self) -> str:
        self._pieces.append(next(self._stream))
        return self._pieces[-1]

    def text(self) -> str:
        """Generates whatever is left, and returns the whole text."""
        for _ in self:
            pass
        return "".join(self._pieces)

    def _generate(
        self,
        next_token: Callable[[list[int]], int],
        prompt: list[int],
        limit: int | None,
        room: int,
        stop_tokens: Collection[int],
    ) -> Iterator[int]:
        while len(self.tokens) not in (limit, room):
            token = next_token(prompt + self.tokens)
            if token in stop_tokens:
                self.finish_reason = "stop"
                return
            self.tokens.append(token)
            yield token
        self.finish_reason = "length" if len(self.tokens) == limit else "cache"

    def _until(self, pieces: Iterator[str], stop: Sequence[str]) -> Iterator[str]:
        """Ends before the first stop string. Text that may be the start of one is held back."""
        held = ""
        for piece in pieces:
            held += piece
            if found := [held.index(text) for text in stop if text in held]:
                self.finish_reason, held = "stop", held[: min(found)]
                break
            doubtful = (i for i in range(len(held)) if any(text.startswith(held[i:]) for text in stop))
            if certain := next(doubtful, len(held)):
                yield held[:certain]
                held = held[certain:]
        if held:
            yield held


def _decode(tokenizer: Tokenizer, prompt: Sequence[int], tokens: Iterator[int]) -> Iterator[str]:
    """Decodes each token after the ones before it, which decide its leading space, and never splits a character."""
    start = max(len(prompt) - 4, 0)
    while start and (not (text := tokenizer.decode(prompt[start:])) or text.startswith(_INCOMPLETE)):
        start -= 1
    context, pending = list(prompt[start:]), list[int]()

    def pending_text() -> str:
        before, after = tokenizer.decode(context), tokenizer.decode(context + pending)
        return after.removeprefix(before) if after.startswith(before) else tokenizer.decode(pending)

    for token in tokens:
        pending.append(token)
        if (text := pending_text()) and not text.endswith(_INCOMPLETE):
            yield text
            context, pending = pending, []
    yield pending_text()
