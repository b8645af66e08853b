"""Adds up the cycles and the collectives in the text of a compiled program."""

import collections
import dataclasses
import math
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"(ENTRY )?(%[\w.-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?(%[\w.-]+) = (.*?) ([a-z][a-z-]*)\((.*)")
_COLLECTIVE = re.compile(
    r"(all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(-start)?"
)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_NAME = r"%[\w.-]+"


class _Instruction(NamedTuple):
    shape: str
    opcode: str
    rest: str  # The operands and the attributes.

    def find(self, pattern: str) -> str | None:
        match = re.search(pattern, self.rest)
        return match[1] if match else None

    @property
    def operands(self) -> list[str]:
        return re.findall(_NAME, self.rest.partition(")")[0])


_Computation = dict[str, _Instruction]  # By name; the last one also as "ROOT".


@dataclasses.dataclass
class Cost:
    """Of one run of the program, on one device.

    Attributes:
      cycles: the compiler's estimates. It makes none for a collective by itself.
      counts, bytes: of the collectives and their results, by kind.
      loops: for each loop that has cycles, its `name`, `trips` and `cycles` for all of them.
      unknown_loops: those whose trips cannot be told, and which so count once.
    """

    cycles: int = 0
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    bytes: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    loops: list[dict[str, object]] = dataclasses.field(default_factory=list)
    unknown_loops: int = 0


def measure(text: str) -> Cost:
    program, cost = _parse(text), Cost()

    def visit(name: str, times: int, fused: set[object] | None = None) -> int:
        """The cycles of `times` runs of a computation. `fused` has its caller's collectives."""
        cycles = 0
        seen: set[object] = set() if fused is None else fused
        for key, each in program[name].items():
            if key == "ROOT":
                continue
            if kind := _COLLECTIVE.fullmatch(each.opcode):
                # A collective that overlaps with compute stands in each fusion that advances it.
                identity = (each.find(r"channel_id=(\d+)"), _bytes(each))
                if fused is None or identity not in seen:
                    cost.counts[kind[1]] += times
                    cost.bytes[kind[1]] += times * _bytes(each)
                seen.add(identity)
            if each.opcode == "while":
                trips = _trips(each, program[name], program)
                cost.unknown_loops += trips is None
                inner = visit(str(each.find(f"body=({_NAME})")), times * (trips or 1))
                if inner:
                    label = each.find(r'op_name="([^"]*)"') or key
                    cost.loops.append(dict(name=label, trips=trips, cycles=inner))
            elif each.opcode == "conditional":
                branches = re.findall(_NAME, each.rest.partition(")")[2])
                inner = max(visit(branch, times) for branch in branches if branch in program)
            elif each.opcode in ("fusion", "call", "async-start"):
                callee = str(each.find(f"(?:calls|to_apply)=({_NAME})"))
                inner = visit(callee, times, seen if each.opcode == "fusion" else None)
            else:
                inner = 0
            own = each.find(r'"estimated_cycles":"?(\d+)')
            cycles += times * int(own) if own and each.opcode != "while" else inner
        return cycles

    cost.cycles = visit("ENTRY", 1)
    return cost


def _parse(text: str) -> dict[str, _Computation]:
    program: dict[str, _Computation] = {}
    current: _Computation = {}
    for line in text.splitlines():
        if match := _INSTRUCTION.match(line):
            current[match[2]] = _Instruction(*match.group(3, 4, 5))
            if match[1]:
                current["ROOT"] = current[match[2]]
        elif match := _COMPUTATION.match(line):
            current = program["ENTRY" if match[1] else match[2]] = {}
    return program


def _trips(loop: _Instruction, outer: _Computation, program: dict[str, _Computation]) -> int | None:
    """For a loop of the form `for (i = a; i < b; i += c)`, as every scan is."""
    if known := loop.find(r'"known_trip_count":\{"n":"(\d+)"'):
        return int(known)
    condition, body = (
        program[str(loop.find(f"{part}=({_NAME})"))] for part in ("condition", "body")
    )
    test = condition["ROOT"]
    if test.opcode != "compare" or test.find(r"direction=(\w+)") != "LT":
        return None
    counter, limit = (_origin(condition, name) for name in test.operands)
    place, stop = counter.find(r"index=(\d+)"), _constant(limit)
    if place is None or stop is None:
        return None
    start, stride = 0, 1
    if (initial := outer[loop.operands[0]]).opcode == "tuple":
        start = _constant(_origin(outer, initial.operands[int(place)])) or 0
    if body["ROOT"].opcode == "tuple":
        advanced = _origin(body, body["ROOT"].operands[int(place)])
        if advanced.opcode == "add":
            stride = max(_constant(_origin(body, name)) or 1 for name in advanced.operands)
    return max(math.ceil((stop - start) / stride), 0)


def _origin(computation: _Computation, name: str) -> _Instruction:
    each = computation[name]
    return _origin(computation, each.operands[0]) if each.opcode in ("copy", "bitcast") else each


def _constant(each: _Instruction) -> int | None:
    value = each.find(r"^(-?\d+)\)") if each.opcode == "constant" else None
    return None if value is None else int(value)


def _bytes(collective: _Instruction) -> int:
    sizes = [
        int(bits or 8) * math.prod(int(size) for size in shape.split(",") if size) // 8
        for bits, shape in _ARRAY.findall(collective.shape)
    ]
    # The result of these holds the operand too.
    holds_operand = collective.opcode in ("all-gather-start", "collective-permute-start")
    return max(sizes) if holds_operand else sum(sizes)
