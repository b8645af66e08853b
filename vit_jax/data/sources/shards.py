"""Random access to the records of many TFRecord or ArrayRecord files."""

import abc
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.core.errors import UserError, first_line
from vit_jax.core.machine import allow_open_files
from vit_jax.data import cache
from vit_jax.data.sources import tfrecord
from vit_jax.runtime import hosts

_INDEXING_THREADS = 16


class Shards(abc.ABC):
    """The split `name` of a data set: `files`, which hold `counts` of records."""

    def __init__(self, name: str, files: Sequence[Path], counts: Sequence[int]) -> None:
        self.name, self.files, self.counts = name, files, counts
        self.starts = [0, *itertools.accumulate(counts)]  # Of each file's records in the split.

    @abc.abstractmethod
    def read(self, shard: int, record: int) -> bytes:
        """Several threads may call it at once."""

    @abc.abstractmethod
    def stream(self, shard: int, start: int, stop: int) -> Iterator[bytes]:
        """Records of one file in order, which is far quicker than one by one."""

    def fetch(self, shard: int, start: int, stop: int) -> Callable[[int], bytes]:
        """Reads records of one file at once, and gives what `read` is for them."""
        records = list(self.stream(shard, start, stop))
        return lambda record: records[record - start]

    def _check_count(self, shard: int, found: int) -> None:
        if found != self.counts[shard]:
            raise UserError(
                f"{self.files[shard]} holds {found:,} records, but dataset_info.json says "
                f"{self.counts[shard]:,}. Copy the data set again."
            )


class TfRecordShards(Shards):
    """The files have no index, so the first use reads them through and caches one."""

    def __init__(self, name: str, files: Sequence[Path], counts: Sequence[int]) -> None:
        super().__init__(name, files, counts)
        self._firsts = [0, *itertools.accumulate(count + 1 for count in counts)]
        self._bounds: np.ndarray | None = None
        self._lock = threading.Lock()

    def stream(self, shard: int, start: int, stop: int) -> Iterator[bytes]:
        found = 0
        for found, record in enumerate(tfrecord.read_all(self.files[shard]), 1):
            if start < found <= stop:
                yield record
        self._check_count(shard, found)

    def read(self, shard: int, record: int) -> bytes:
        return self.fetch(shard, record, record + 1)(record)

    def fetch(self, shard: int, start: int, stop: int) -> Callable[[int], bytes]:
        with self._lock:
            if self._bounds is None:
                key = ["tfrecord", cache.stamps(self.files)]
                self._bounds = cache.cached(key, self._index, always=True)["bounds"]
        first = self._firsts[shard]
        bounds = self._bounds[first + start : first + stop + 1].tolist()
        read = tfrecord.fetch(str(self.files[shard]), bounds)
        return lambda record: read(record - start)

    def _index(self) -> Iterator[cache.Columns]:
        with ThreadPoolExecutor(_INDEXING_THREADS) as threads:
            found = threads.map(tfrecord.find_bounds, self.files)
            for shard, bounds in enumerate(hosts.progress(found, "Indexing", len(self.files))):
                self._check_count(shard, len(bounds) - 1)
                yield {"bounds": bounds}


class ArrayRecordShards(Shards):
    _AT_ONCE = 4096
    # A range is read in one request, and nothing is read beyond what is asked for.
    _OPTIONS = "readahead_buffer_size:16M,max_parallelism:0"

    def __init__(self, name: str, files: Sequence[Path], counts: Sequence[int]) -> None:
        super().__init__(name, files, counts)
        self._readers: dict[int, Any] = {}
        allow_open_files()  # ImageNet alone has 1,024 files, which is the usual limit.

    def stream(self, shard: int, start: int, stop: int) -> Iterator[bytes]:
        for first in range(start, stop, self._AT_ONCE):
            yield from self._read_many(shard, first, min(first + self._AT_ONCE, stop))

    def read(self, shard: int, record: int) -> bytes:
        return self._read_many(shard, [record])[0]

    def _read_many(self, shard: int, *which: Any) -> list[bytes]:
        from array_record.python.array_record_module import ArrayRecordReader

        try:
            if shard not in self._readers:
                file = str(self.files[shard])
                reader = ArrayRecordReader(
                    file, options=self._OPTIONS, file_reader_buffer_size=2**12
                )
                if not reader.ok():
                    reader.close()  # Only this raises the cause.
                self._check_count(shard, reader.num_records())
                self._readers.setdefault(shard, reader)
            return self._readers[shard].read(*which)
        except (RuntimeError, IndexError) as error:
            raise UserError(f"Cannot read {self.files[shard]}: {first_line(error)}") from error
