"""The one loader. A training batch is a pure function of the seed and the step."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import grain
import numpy as np

from vit_jax.core.errors import UserError
from vit_jax.core.machine import usable_cores
from vit_jax.data import stretches
from vit_jax.data.unreadable import Faults
from vit_jax.runtime.meshes import host_rows

Batch = dict[str, Any]  # Arrays whose first axis counts examples.

_BATCHES_AHEAD = 3
_BATCHES_HELD = 4 * _BATCHES_AHEAD
_EXAMPLES_PER_THREAD = 32
_MOST_TRIES = 32  # After so many failures in a row, the cause is not a few bad files.


class Source(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


def training_batches(
    source: Source,
    transform: Callable[[Any, np.random.Generator], Batch],
    *,
    batch: int,
    seed: int,
    repeats: int = 1,
    stretch: int = 1,
) -> grain.MapDataset[Batch]:
    """An endless data set whose element `step` is this host's share of that step's batch.

    Every epoch is shuffled anew. Order and augmentation are drawn over the global stream of
    examples, so they do not depend on the number of hosts or threads. In a run, an example whose
    reading raises a `UserError` is replaced by one that the seed and its place decide.

    Args:
      source: anything with a length and an index.
      transform: (an element of `source`, its own generator) -> a dict of arrays.
      batch: the global batch size.
      seed: fixes the order and the generators.
      repeats: each example stands so many times in its batch, each with a generator of its own.
      stretch: so many consecutive examples stay together, in one row of consecutive batches.
    """
    # grain adds the epoch to its seed, so seeds 0 and 1 would give the same epochs, one apart.
    order_seed, noise_seed = np.random.SeedSequence(seed).generate_state(2).tolist()
    distinct = -(-batch // repeats)
    choose = _order(len(source), distinct, stretch, order_seed)
    if stretch > 1 and stretches.is_remote(source):
        # Each row's stretch, and its next one for the batches that are read ahead.
        rows = len(host_rows(batch))
        source = stretches.Fetching(source, stretch, 2 * rows + _BATCHES_HELD)
    faults = Faults(len(source), "Another example takes its place")

    def read(position: int, rng: np.random.Generator) -> Batch:
        step, row = divmod(position, batch)
        index, failed = choose(step, row % distinct), list[UserError]()
        while len(failed) < _MOST_TRIES:
            try:
                return transform(source[index], rng)
            except UserError as error:
                faults.note(index, error)
                failed.append(error)
            replaced = faults.tolerance.replaced
            replaced[index] = min(step, replaced.get(index, step))
            rng = np.random.default_rng([noise_seed, position, len(failed)])
            index = int(rng.integers(len(source)))
        raise failed[0]

    examples = grain.MapDataset.range(sys.maxsize).random_map(read, seed=noise_seed)
    steps = grain.MapDataset.range(sys.maxsize // batch)
    return _batches(steps, examples.__getitem__, batch)


def _order(size: int, rows: int, stretch: int, seed: int) -> Callable[[int, int], int]:
    """(step, row) -> the index of its example."""
    if stretch > 1 and size >= rows:
        return stretches.lanes(size, rows, stretch, seed)
    # A range and not `MapDataset.source`, whose bookkeeping costs more than a small image does.
    order = grain.MapDataset.range(size).shuffle(seed).repeat()
    return lambda step, row: order[step * rows + row]


def evaluation_batches(
    source: Source, transform: Callable[[Any], Batch], *, batch: int
) -> grain.MapDataset[Batch]:
    """Every example once, in order.

    `mask` is False for the rows that fill up the last batch, and for those that cannot be read.
    """
    if stretches.is_remote(source):
        kept = _BATCHES_HELD * -(-len(host_rows(batch)) // stretches.USUAL)
        source = stretches.Fetching(source, stretches.USUAL, kept)
    faults = Faults(len(source), "It is left out")

    def attempt(index: int) -> Batch | None:
        try:
            return transform(source[index])
        except UserError as error:
            faults.note(index, error)
            return None

    @functools.cache
    def filling() -> Batch:
        if row := next(filter(None, map(attempt, reversed(range(len(source))))), None):
            return row
        raise UserError(f"None of the {len(source):,} can be read.")

    def read(index: int) -> Batch:
        row = attempt(index) if index < len(source) else None
        return {**(row or filling()), "mask": row is not None}

    steps = grain.MapDataset.range(-(-len(source) // batch))
    return _batches(steps, read, batch)


@contextlib.contextmanager
def prefetch(batches: grain.MapDataset[Batch]) -> Iterator[Iterator[Batch]]:
    """Iterates over `batches` while threads decode the next few."""
    options = grain.ReadOptions(num_threads=2, prefetch_buffer_size=_BATCHES_AHEAD)
    with contextlib.closing(iter(batches.to_iter_dataset(options))) as iterator:
        yield iterator


def _batches(
    steps: grain.MapDataset[int], read: Callable[[int], Batch], batch: int
) -> grain.MapDataset[Batch]:
    rows = host_rows(batch)  # Now, since the threads that read do not see the mesh.
    return steps.map(lambda step: _gather(read, [step * batch + row for row in rows]))


def _gather(read: Callable[[int], Any], indices: Sequence[int]) -> Batch:
    # Threads take runs of examples: a future for each would cost more than a small image does.
    length = min(-(-len(indices) // usable_cores()), _EXAMPLES_PER_THREAD)
    runs = [indices[start : start + length] for start in range(0, len(indices), length)]
    results = _decoders().map(lambda run: [read(index) for index in run], runs)
    return _stack([example for run in results for example in run])


def _stack(rows: list[Any]) -> Any:
    if isinstance(rows[0], Mapping):
        return {key: _stack([row[key] for row in rows]) for key in rows[0]}
    return np.array(rows)


@functools.cache
def _decoders() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(usable_cores(), thread_name_prefix="decode")
