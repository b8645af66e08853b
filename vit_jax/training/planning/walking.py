"""Follows a traced step as a compiler would run it, and adds up its memory and its traffic.

The model is simple. Products, reductions and kernels read and write whole arrays in memory. Every
other operation is fused into those that use it, and so only keeps its own inputs alive.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax.extend import core

from vit_jax.runtime.macs import macs_of

_CALLS = ("jit", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call", "closed_call")
_PRODUCTS = ("dot_general", "conv_general_dilated")
_KERNELS = ("attention_pass", "shard_map", "scan", "while", "cond", "sort", "top_k")
_WRITERS = ("reduce_", "arg", "cum", "scatter", "select_and_scatter")
_VIEWS = ("reshape", "transpose", "squeeze", "sharding_constraint", "stop_gradient", "copy")


@dataclasses.dataclass(eq=False)
class _Buffer:
    size: float
    first: int
    last: int


@dataclasses.dataclass(eq=False)
class _Value:
    """An array. It lies in its one buffer if `is_stored`, and is else computed from its buffers."""

    size: float
    buffers: frozenset[_Buffer]
    is_stored: bool = False
    viewed: "_Value | None" = None


@dataclasses.dataclass
class Totals:
    """On one device.

    Attributes:
      peak: the most bytes that are alive at once, beside the inputs.
      traffic: the bytes that are read and written.
      macs: the multiply-adds of all devices, with those that are repeated.
    """

    peak: float = 0
    traffic: float = 0
    macs: float = 0


@dataclasses.dataclass
class Walk:
    """Attributes:
    size_of: an array's bytes on one device.
    fuses_operands: a product can compute its operands as it reads them, as on a TPU.
    """

    size_of: Callable[[Any], float]
    fuses_operands: bool

    def totals(self, jaxpr: Any) -> Totals:
        """The results overwrite the inputs, as a donated state and a loop's carry do."""
        run = _Run(self)
        inputs = [run.given(var.aval) for var in jaxpr.invars]
        for result in run.follow(jaxpr, inputs):
            run.read(result)
            run.totals.traffic += result.size
        run.totals.peak = max(run.alive())
        return run.totals


class _Run:
    def __init__(self, walk: Walk) -> None:
        self._walk, self._now, self._buffers, self.totals = walk, 0, list[_Buffer](), Totals()

    def given(self, aval: Any) -> _Value:
        return _Value(self._walk.size_of(aval), frozenset(), is_stored=True)

    def follow(self, jaxpr: Any, inputs: Sequence[_Value]) -> list[_Value]:
        values = dict(zip(jaxpr.invars, inputs, strict=True))

        def find(var: Any) -> _Value:
            return (
                self.given(var.aval)
                if isinstance(var, core.Literal) or var not in values
                else values[var]
            )

        for equation in jaxpr.eqns:
            results = self._apply(equation, [find(var) for var in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
        return [find(var) for var in jaxpr.outvars]

    def _apply(self, equation: Any, operands: list[_Value]) -> list[_Value]:
        name, inner = equation.primitive.name, list(core.jaxprs_in_params(equation.params))
        sizes = [self._walk.size_of(var.aval) for var in equation.outvars]
        if name in _CALLS:
            if equation.params.get("prevent_cse"):
                operands = [self._store(each) for each in operands]
            return self.follow(inner[0], operands)
        if not (name in _PRODUCTS or name in _KERNELS or name.startswith(_WRITERS)):
            buffers = frozenset[_Buffer]().union(*(each.buffers for each in operands))
            viewed = operands[0] if name in _VIEWS else None
            return [_Value(size, buffers, viewed=viewed) for size in sizes]

        if name in _KERNELS or (name in _PRODUCTS and not self._walk.fuses_operands):
            operands = [self._store(each) for each in operands]
        self._now += 1
        for each in operands:
            self.read(each)
        if name == "scan":
            body = self._walk.totals(inner[0])
            self._allocate(body.peak)
            self.totals.traffic += equation.params["length"] * body.traffic
        else:
            self.totals.traffic += sum(sizes) + sum(each.size for each in operands)
        self.totals.macs += macs_of(equation)
        return [_Value(size, frozenset([self._allocate(size)]), is_stored=True) for size in sizes]

    def read(self, value: _Value) -> None:
        for buffer in value.buffers:
            buffer.last = self._now

    def _store(self, value: _Value) -> _Value:
        if value.viewed:
            value.buffers = self._store(value.viewed).buffers
        elif not value.is_stored:
            self._now += 1
            self.read(value)
            self.totals.traffic += 2 * value.size
            value.buffers, value.is_stored = frozenset([self._allocate(value.size)]), True
        return value

    def _allocate(self, size: float) -> _Buffer:
        self._buffers.append(buffer := _Buffer(size, self._now, self._now))
        return buffer

    def alive(self) -> Iterator[float]:
        changes = [0.0] * (self._now + 2)
        for buffer in self._buffers:
            changes[buffer.first] += buffer.size
            changes[buffer.last + 1] -= buffer.size
        return itertools.accumulate(changes)
