"""Evaluation that counts every example once."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from vit_jax.core.fields import Count, checked
from vit_jax.core.trees import Variables
from vit_jax.data.dataset import Examples
from vit_jax.data.loader import Batch, Source, evaluation_batches, prefetch
from vit_jax.runtime import hosts, meshes
from vit_jax.runtime.compiling import jit_forward
from vit_jax.training import stopping
from vit_jax.training.metrics import Mean, average


def counts(count: int, size: int) -> dict[str, float]:
    """Of the examples that were evaluated, and of the others, if there are any."""
    return {"count": count} | ({"unreadable": size - count} if count < size else {})


class Evaluator:
    """Averages per-example measures over `source`. Call it with the variables and the mesh.

    Args:
      source: anything with a length and an index.
      transform: an element of `source` -> a dict of arrays.
      measure: (variables, batch) -> for each name, values [N], or a `Mean` of totals [N] and
        weights [N]. It runs under jit.
      batch: rounded up to a multiple of the devices.
    """

    def __init__(
        self,
        source: Source,
        transform: Callable[[Any], Batch],
        measure: Callable[[Variables, Batch], Mapping[str, jax.Array | Mean]],
        *,
        batch: int,
    ) -> None:
        checked("batch", batch, Count)
        self._source, self._transform, self._measure = source, transform, measure
        self._batch = min(batch, len(source))
        self._sum = jit_forward(self._sum_real_rows)

    @functools.cached_property
    def identity(self) -> tuple[int, str]:
        """What all hosts must agree on."""
        if jax.process_count() > 1 and isinstance(self._source, Examples):
            return len(self._source), self._source.fingerprint()
        return len(self._source), ""

    def __call__(self, variables: Variables, mesh: Mesh) -> dict[str, float]:
        """The mean of each measure, and the `count` of examples."""
        sums = [*self._run(self._sum, variables, mesh)]
        count = sum(int(rows) for _, rows in sums)
        return average(means for means, _ in sums) | counts(count, len(self._source))

    def _run(self, function: Callable[..., Any], variables: Variables, mesh: Mesh) -> Iterator[Any]:
        """What `function` gives for each batch, on the host."""
        hosts.check_same({"the evaluation data": self.identity})
        size = meshes.even_batch(self._batch, mesh)
        with jax.set_mesh(mesh):
            batches = evaluation_batches(self._source, self._transform, batch=size)
        waiting: list[Any] = []
        with prefetch(batches) as stream:
            for batch in hosts.progress(stream, "Evaluating", len(batches)):
                with jax.set_mesh(mesh):
                    *done, last = *waiting, function(variables, meshes.shard_batch(batch, mesh))
                # One batch ahead keeps the device busy, and bounds the batches in its memory.
                waiting = [last]
                yield from jax.device_get(done)
                stopping.check()
        yield from jax.device_get(waiting)

    def _sum_real_rows(
        self, variables: Variables, batch: Batch
    ) -> tuple[dict[str, Mean], jax.Array]:
        mask = batch["mask"]
        means = {
            name: value if isinstance(value, Mean) else Mean(value, 1)
            for name, value in self._measure(variables, batch).items()
        }
        sums = jax.tree.map(lambda x: jnp.where(mask, x, 0).sum(dtype=jnp.float32), means)
        return sums, mask.sum()


class Collector(Evaluator):
    """For a score that is no mean. Its `measure` gives arrays [N, ...]."""

    def rows(self, variables: Variables, mesh: Mesh) -> dict[str, np.ndarray]:
        """Each array, with a row for every readable example, in order, on every host.

        `index` has the place of each in the source.
        """
        batches = self._run(self._gather, variables, mesh)
        rows = jax.tree.map(lambda *parts: np.concatenate(parts), *batches)
        index = np.flatnonzero(rows.pop("mask"))
        return {name: values[index] for name, values in rows.items()} | {"index": index}

    def each(self, variables: Variables, mesh: Mesh) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
        """The place and the row of one example at a time, for rows that are too large to keep."""
        for number, rows in enumerate(self._run(self._gather, variables, mesh)):
            for row in np.flatnonzero(is_read := rows.pop("mask")).tolist():
                yield number * len(is_read) + row, {name: x[row] for name, x in rows.items()}

    @functools.cached_property
    def _gather(self) -> Callable[..., Any]:
        def gather(variables: Variables, batch: Batch) -> Any:
            rows = dict(self._measure(variables, batch), mask=batch["mask"])
            return jax.lax.with_sharding_constraint(rows, PartitionSpec())

        return jit_forward(gather)
