"""Gives a kernel that has only a gradient every other derivative too, by the plain equations.

A `custom_vjp` alone would refuse forward mode, and a fused gradient has no gradient of its own. So
each pass of the kernel becomes a primitive that is differentiated as the equations are. The tangent
is one too: run, it is the plain tangent, and transposed, as by `jax.grad`, the kernel's gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from vit_jax.layers.kernels.plain import Inputs, Kernel, Limits, plain

Function = Callable[..., Any]


def with_every_derivative(kernel: Kernel, inputs: Inputs, limits: Limits) -> Array:
    """`kernel(inputs, limits)`."""
    # jax traces the rules later, outside the caller's context. Pallas refuses any for bfloat16.
    precision = jax.config.values["jax_default_matmul_precision"]
    passes = _Passes(kernel, precision if inputs.query.dtype == "float32" else None)
    attend = jax.custom_jvp(passes.output)

    @attend.defjvp
    def _(primals: tuple[Inputs, Limits], tangents: tuple[Inputs, Any]) -> tuple[Array, Array]:
        output, kept = passes.forward(*primals)
        return output, passes.tangent((*primals, output, kept), tangents[0])

    return attend(inputs, limits)


class _Passes:
    """A `state` has the inputs, the limits, and both results of `forward`."""

    def __init__(self, kernel: Kernel, precision: str | None) -> None:
        self._kernel, self._precision = kernel, precision

    def output(self, inputs: Inputs, limits: Limits) -> Array:
        return self._call(self._kernel, plain, (inputs, limits))

    def forward(self, inputs: Inputs, limits: Limits) -> tuple[Array, list[Array]]:
        """The output, and what else the gradient needs."""

        def fast(inputs: Inputs, limits: Limits) -> tuple[Array, list[Array]]:
            output, pullback = jax.vjp(lambda x: self._kernel(x, limits), inputs)
            needed, self._pullback_tree = jax.tree.flatten(pullback)
            known = jax.tree.leaves((inputs, limits, output))
            kept = [x for x in needed if not any(x is each for each in known)]
            places = {id(x): place for place, x in enumerate([*known, *kept])}
            self._places = [places[id(x)] for x in needed]
            return output, kept

        return self._call(fast, plain, (inputs, limits))

    def backward(self, state: Any, slope: Array) -> Inputs:
        def fast(state: Any, slope: Array) -> Inputs:
            arrays = jax.tree.leaves(state)
            pullback = jax.tree.unflatten(self._pullback_tree, [arrays[n] for n in self._places])
            return pullback(slope)[0]

        def slow(state: Any, slope: Array) -> Inputs:
            return jax.vjp(lambda x: plain(x, state[1]), state[0])[1](slope)[0]

        return self._call(fast, slow, (state, slope))

    def tangent(self, state: Any, tangents: Inputs) -> Array:
        def push(state: Any, tangents: Inputs) -> Array:
            return jax.jvp(lambda x: plain(x, state[1]), [state[0]], [tangents])[1]

        leaves, tree = jax.tree.flatten(state)

        def pull(arrays: Sequence[Array], slope: Array) -> list[Array]:
            return jax.tree.leaves(self.backward(jax.tree.unflatten(tree, arrays), slope))

        return self._call(push, push, (state, tangents), (len(leaves), pull))

    def _call(self, fast: Function, slow: Function, arguments: Any, linear: Any = None) -> Any:
        """`fast(*arguments)`, with the derivatives of `slow`. Results that it lacks have none."""
        arrays, tree = jax.tree.flatten(arguments)

        def flat(function: Function, arrays: Sequence[Array]) -> Any:
            with jax.default_matmul_precision(self._precision):
                return function(*jax.tree.unflatten(tree, arrays))

        program, result = jax.make_jaxpr(lambda x: flat(fast, x), return_shape=True)(arrays)
        results = _pass_p.bind(
            *arrays, program=program, slow=lambda *x: jax.tree.leaves(flat(slow, x)), linear=linear
        )
        return jax.tree.unflatten(jax.tree.structure(result), results)


# It runs `program`. If `linear` is (count, pull), it is linear in the operands after the first
# `count`, and `pull(those first, the result's slope)` gives the slopes of the others.
_pass_p = Primitive("attention_pass")
_pass_p.multiple_results = True


def _run(*arrays: Any, program: Any, **_: Any) -> Any:
    return jaxpr_as_fun(program)(*arrays)


def _differentiate(primals: Any, tangents: Any, **options: Any) -> Any:
    results = _pass_p.bind(*primals, **options)
    moved = jax.jvp(options["slow"], list(primals), list(map(ad.instantiate_zeros, tangents)))[1]
    still = (ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results[len(moved) :])
    return results, [*moved, *still]


def _transpose(slopes: Any, *arrays: Any, linear: Any, **_: Any) -> Any:
    count, pull = linear
    pairs = zip(arrays[count:], pull(arrays[:count], ad.instantiate_zeros(slopes[0])), strict=True)
    return [None] * count + [slope if ad.is_undefined_primal(x) else None for x, slope in pairs]


def _batch(arrays: Any, axes: Any, *, program: Any, slow: Function, linear: Any) -> Any:
    """In turn, since jax's own rules for cuDNN lose a bias's gradient."""
    pairs = list(zip(arrays, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    arrays = [batching.bdim_at_front(x, axis, size) for x, axis in pairs]
    in_turn = jax.make_jaxpr(lambda x: jax.lax.map(lambda x: jaxpr_as_fun(program)(*x), x))(arrays)
    linear = linear and (linear[0], jax.vmap(linear[1]))
    results = _pass_p.bind(*arrays, program=in_turn, slow=jax.vmap(slow), linear=linear)
    return results, [0] * len(results)


_pass_p.def_impl(_run)
_pass_p.def_abstract_eval(lambda *_, program, **__: program.out_avals)
mlir.register_lowering(_pass_p, mlir.lower_fun(_run))
ad.primitive_jvps[_pass_p] = _differentiate
ad.primitive_transposes[_pass_p] = _transpose
batching.primitive_batchers[_pass_p] = _batch
