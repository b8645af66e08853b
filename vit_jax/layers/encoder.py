"""A stack of blocks: unrolled or scanned, with or without rematerialisation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from vit_jax.layers.block import Block, Visibility, rematerialised
from vit_jax.layers.dropout import drop_path_rates
from vit_jax.layers.intermediates import (
    LOSSES,
    METRICS,
    SOWN,
    is_inspected,
    mean_metrics,
    show_to_imitate,
)


class Encoder(nn.Module):
    """`depth` blocks on tokens [N, T, D]; given a context in `visibility`, a decoder.

    The parameters are `block_0`, `block_1`, ... whatever `remat` and `scan` say, so one checkpoint
    serves all four combinations.

    Attributes:
      block: the fields of `kind`, which is `Block` or derives from it.
      drop_path: the stochastic depth rate of the last block.
      remat: recompute each block in the backward pass instead of keeping its activations.
      scan: compile one block and loop over it. Blocks that differ, or have statistics, cannot.
      changes: for some blocks, by their index, the fields that differ from `block`.
    """

    depth: int
    block: Mapping[str, Any]
    drop_path: float = 0.0
    remat: bool = False
    scan: bool = False
    kind: type[Block] = Block
    changes: Mapping[int, Mapping[str, Any]] | None = None

    def __call__(
        self,
        x: Array,
        visibility: Visibility | None = None,
        *,
        leading: int | None = None,
        train: bool = False,
    ) -> Array:
        """With `leading`, gives only so many leading tokens, and spares most of the last block."""
        outputs = self._run(x, visibility or Visibility(), leading, train, keep_all=False)
        return outputs[-1][:, :leading]

    def every_output(
        self, x: Array, visibility: Visibility | None = None, *, train: bool = False
    ) -> list[Array]:
        """The output [N, T, D] of each block."""
        return self._run(x, visibility or Visibility(), None, train, keep_all=True)

    @nn.compact
    def _run(
        self, x: Array, visibility: Visibility, leading: int | None, train: bool, keep_all: bool
    ) -> list[Array]:
        block = rematerialised(self.kind, self.remat)
        rates = drop_path_rates(self.drop_path, self.depth)
        plain = self.is_initializing() or is_inspected(self)
        can_loop = not (self.changes or self.variables.get("batch_stats"))
        if self.scan and can_loop and not plain and visibility.slot is None:
            return self._scan(block, x, visibility, rates, train, keep_all)
        states, may_skip = [x], vars(self.kind).get("takes_leading") and not plain
        for index, rate in enumerate(rates):
            shortcut = leading if index == self.depth - 1 and may_skip else None
            lean = index < self.depth // 6 and not self.remat  # On a TPU: less memory, nearly free.
            fields = {**self.block, **(self.changes or {}).get(index, {})}
            layer = block(**fields, leading=shortcut, lean=lean, name=f"block_{index}")
            states.append(layer(states[-1], visibility, rate or None, train))
        show_to_imitate(self, "states", states)
        return states[1:]

    def _scan(
        self,
        block: Callable[..., nn.Module],
        x: Array,
        visibility: Visibility,
        rates: list[float],
        train: bool,
        keep_all: bool,
    ) -> list[Array]:
        blocks = [self.variables["params"][f"block_{index}"] for index in range(self.depth)]
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *blocks)
        rngs = {}
        if train and self.has_rng("dropout"):
            rngs["dropout"] = jax.random.split(self.make_rng("dropout"), self.depth)

        def body(x: Array, layer: Any) -> tuple[Array, Any]:
            params, rate, rngs = layer
            module, inputs = block(**self.block, parent=None), (x, visibility, rate, train)
            y, sown = module.apply({"params": params}, *inputs, rngs=rngs, mutable=SOWN)
            return y, (y if keep_all else None, sown)

        layers = stacked, jnp.array(rates) if any(rates) else None, rngs
        x, (each, sown) = jax.lax.scan(body, x, layers)
        for losses in jax.tree.leaves(sown.get(LOSSES)):
            self.sow(LOSSES, "blocks", losses.sum())
        for name, mean in mean_metrics(sown.get(METRICS, {})).items():
            self.sow(METRICS, name, mean)
        return [x] if each is None else list(each)


def pruned(kept_heads: Sequence[int], attentions: int = 1) -> dict[int, dict[str, Any]]:
    """`Encoder.changes` for blocks with so many `attentions`, from the heads of each in turn."""
    starts = range(0, len(kept_heads), attentions)
    return {n: {"kept_heads": tuple(kept_heads[x : x + attentions])} for n, x in enumerate(starts)}
