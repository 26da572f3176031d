"""A file with its signatures and its state, run on arrays by name."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from penlight.errors import InputError
from penlight.flatbuffer.reader import read_metadata, refusing_damage
from penlight.runtime.calls import Arrays
from penlight.runtime.interface import (
    DEFAULT_SIGNATURE,
    METADATA_NAME,
    STATE_METADATA_PREFIX,
    Interface,
    TensorInfo,
    decode,
)
from penlight.runtime.session import Runner, Session
from penlight.runtime.storage import Storage
from penlight.runtime.validation import check_interfaces
from penlight.support.locks import Lock


class Executable:
    """Calls from several threads take turns."""

    def __init__(
        self, storage: Storage, interfaces: Mapping[str, Interface] | None = None, num_threads: int | None = None
    ) -> None:
        self.storage, self.num_threads = storage, num_threads
        self._lock = Lock()
        self.open_session: Callable[[Storage, int | None], Runner] = Session
        self.session: Runner | None = None
        self._state: Arrays = {}
        self._metadata = read_metadata(storage.content, storage.label)
        if interfaces is None:
            self.session = session = Session(storage, num_threads)  # which checks every table of the file
            with refusing_damage(storage.label):
                interfaces = actual = session.guess_interfaces()
                if (stored := self._metadata.get(METADATA_NAME)) is not None:
                    interfaces = decode(bytes(stored), storage.label)
                    check_interfaces(interfaces, actual, self._metadata, storage.label)
        self.interfaces = dict(interfaces)

    def reset_state(self) -> None:
        with self._lock:
            self.session, self._state = None, {}

    def interface(self, name: str | None) -> Interface:
        if name is None and len(self.interfaces) == 1:
            return next(iter(self.interfaces.values()))
        if (name or DEFAULT_SIGNATURE) not in self.interfaces:
            problem = "Choose a signature" if name is None else f"There is no signature {name!r}. Choose one"
            raise InputError(f"{problem} with signature_name=, from {list(self.interfaces)}.")
        return self.interfaces[name or DEFAULT_SIGNATURE]

    def run(self, chosen: Interface, inputs: Arrays) -> Arrays:
        with self._lock:
            if self.session is None:
                self.session = self.open_session(self.storage, self.num_threads)
            state = {info.name: self.explicit_state(info) for info in chosen.inputs if info.name not in inputs}
            outputs = self.session.run(chosen.name, state | inputs)
            self._state |= {name: outputs[output] for name, output in chosen.state.items() if output}
            return outputs

    def explicit_state(self, info: TensorInfo) -> np.ndarray:
        if info.name not in self._state:
            stored = self._metadata.get(STATE_METADATA_PREFIX + info.name)
            shape: Any = info.shape
            self._state[info.name] = (
                np.full(shape, info.zero_point, info.dtype)
                if stored is None
                else stored.view(info.dtype).reshape(shape)
            )
        return self._state[info.name]
