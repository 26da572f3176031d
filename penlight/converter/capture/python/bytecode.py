"""What a function's bytecode says about a place in it: what is still needed there, and where it leads."""

from __future__ import annotations

import bisect
import dis
import functools
import types

_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_ENDS_STATEMENT = ("STORE_", "POP_", "JUMP_", "DELETE_", *_ENDS)
_PREFIXES = ("EXTENDED_ARG", "TO_BOOL")


def _reads_and_writes(instruction: dis.Instruction) -> tuple[set[str], set[str]]:
    """Newer Pythons fuse two accesses into one instruction, such as STORE_FAST_LOAD_FAST."""
    if "_FAST" not in instruction.opname:
        return set(), set()
    kinds = [word for word in instruction.opname.split("_") if word in ("LOAD", "STORE", "DELETE")]
    names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
    pairs = list(zip(kinds, names, strict=True))
    return {name for kind, name in pairs if kind == "LOAD"}, {name for kind, name in pairs if kind != "LOAD"}


class Bytecode:
    """A place is the index of an instruction."""

    def __init__(self, code: types.CodeType) -> None:
        listing = dis.Bytecode(code)
        self.code, self.instructions = code, list(listing)
        self._offsets = [instruction.offset for instruction in self.instructions]
        self._table = listing.exception_entries  # type: ignore[attr-defined]
        self._handlers = {
            place: self.place(entry.target)
            for entry in self._table
            for place in range(self.place(entry.start), self.place(entry.end - 1) + 1)
        }
        self._accesses = list(map(_reads_and_writes, self.instructions))

    def place(self, offset: int) -> int:
        return bisect.bisect_right(self._offsets, offset) - 1

    def name(self, place: int) -> str:
        return self.instructions[place].opname if place < len(self.instructions) else ""

    def past_prefixes(self, place: int) -> int:
        return self.past_prefixes(place + 1) if self.name(place) in _PREFIXES else place

    def _jump(self, place: int) -> int | None:
        instruction = self.instructions[place]
        return self.place(instruction.argval) if instruction.opcode in dis.hasjrel else None

    def _successors(self, place: int) -> list[int]:
        goes_on = self.name(place) not in (*_ENDS, *_ALWAYS_JUMPS) and place + 1 < len(self.instructions)
        return [after for after in (place + 1 if goes_on else None, self._jump(place)) if after is not None]

    def _effect(self, place: int, jump: bool) -> int:
        instruction = self.instructions[place]
        if instruction.opname == "RETURN_GENERATOR":  # the first `next` pushes a value
            return 1
        return dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)

    @functools.cached_property
    def depths(self) -> list[int]:
        """How many values are on the stack before each instruction."""
        found: dict[int, int] = {}
        pending = [(self.place(entry.target), entry.depth + (2 if entry.lasti else 1)) for entry in self._table]
        pending.append((0, 0))
        while pending:
            place, depth = pending.pop()
            if place not in found:
                found[place] = depth
                pending += [(n, depth + self._effect(place, n != place + 1)) for n in self._successors(place)]
        return [found.get(place, 0) for place in range(len(self.instructions))]

    def floor(self, place: int) -> int:
        """How many values on the stack this instruction leaves alone. Its result lands on top of them."""
        if self.name(place) == "FOR_ITER":
            return self.depths[place]
        after = self.depths[place] + self._effect(place, False)
        return after if self.name(place).startswith(_ENDS_STATEMENT) else after - 1

    @functools.cached_property
    def _live(self) -> list[set[str]]:
        live: list[set[str]] = [set() for _ in self.instructions]
        changed = True
        while changed:
            changed = False
            for place in reversed(range(len(live))):
                reads, writes = self._accesses[place]
                after = set().union(*(live[n] for n in self._successors(place)))
                now = reads | (after - writes) | (live[self._handlers[place]] if place in self._handlers else set())
                changed |= now != live[place]
                live[place] = now
        return live

    @functools.cache  # noqa: B019  (there is one Bytecode for each code object)
    def needed(self, place: int, with_operands: bool) -> list[str]:
        """The locals that are read later, and those that went into values waiting on the stack."""
        code = self.code
        names = {*self._live[place], *code.co_cellvars, *code.co_freevars}
        if self.is_comprehension or {"locals", "vars", "eval"} & set(code.co_names):
            names.update(code.co_varnames)
        if "super" in code.co_names:
            names.update(code.co_varnames[:1])
        floor, waiting = self.depths[place] if with_operands else self.floor(place), False
        for earlier in reversed(range(place)):
            after = self.depths[earlier] + self._effect(earlier, False)
            if after <= floor:
                floor, waiting = after, not self.name(earlier).startswith(_ENDS_STATEMENT)
            if floor <= 0:
                break
            if waiting:
                names |= self._accesses[earlier][0]
        return sorted(names)

    @property
    def is_comprehension(self) -> bool:
        return self.code.co_name in ("<listcomp>", "<setcomp>", "<dictcomp>")

    @functools.cached_property
    def in_expression(self) -> set[int]:
        """The places inside `a if test else b` and comprehensions, where a new line starts no new statement."""
        if self.is_comprehension:
            return set(range(len(self.instructions)))
        places: set[int] = set()
        for place in range(len(self.instructions) - 1):
            if self.name(place) == "JUMP_FORWARD" and self.depths[place] > self.depths[place + 1]:
                tests = [earlier for earlier in range(place) if self._jump(earlier) == place + 1]
                places.update(range(min(tests, default=place) + 1, self._jump(place) or place))
            elif self.name(place) in ("LIST_APPEND", "SET_ADD", "MAP_ADD") and self.name(place + 1) == "JUMP_BACKWARD":
                places.update(range(self._jump(place + 1) or place, place + 2))
        return places

    def is_subscript(self, place: int) -> bool:
        return self.name(place).endswith("_SUBSCR") or self.instructions[place].argrepr == "[]"

    def in_while_loop(self, place: int) -> bool:
        starts = (self._jump(end) for end in range(place, len(self.instructions)))
        return any(n is not None and n <= place and self.name(self.past_prefixes(n)) != "FOR_ITER" for n in starts)

    def _only_raises(self, start: int) -> bool:
        seen, pending = set(), [start]
        while pending:
            if (place := pending.pop()) not in seen:
                seen.add(place)
                pending += self._successors(place)
        return not any(self.name(place).startswith(("RETURN", "YIELD")) for place in seen)

    def passing_outcome(self, place: int) -> bool | None:
        """For a test on one of whose sides the function can only raise, the outcome that avoids that side."""
        place = self.past_prefixes(place)
        name, target = self.name(place), self._jump(place)
        if target is None or not ("IF_TRUE" in name or "IF_FALSE" in name):
            return None
        jumps_on = "IF_TRUE" in name
        after_jump, after_test = self._only_raises(target), self._only_raises(place + 1)
        return None if after_jump == after_test else jumps_on if after_test else not jumps_on

    @functools.cached_property
    def has_except(self) -> bool:
        return any(self.catches(self.place(entry.start)) for entry in self._table)

    def catches(self, place: int) -> bool:
        """Whether an `except` clause may stop an exception here. One that always raises again does not count."""
        seen = set()
        while place in self._handlers and place not in seen:
            seen.add(place)
            place = self._handlers[place]
            if self.name(place + 1) != "WITH_EXCEPT_START" and not self._only_raises(place):
                return True
        return False


bytecode_of = functools.lru_cache(maxsize=1024)(Bytecode)


def place_of(frame: types.FrameType) -> tuple[Bytecode, int]:
    bytecode = bytecode_of(frame.f_code)
    return bytecode, bytecode.place(frame.f_lasti)
