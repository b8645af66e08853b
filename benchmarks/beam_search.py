"""Races beam search against transformers' `generate` on a Marian model of the same size.

    python benchmarks/beam_search.py [small] [base]

Both models are random, in float32 and cached, and write the same number of tokens. TORCH_PYTHON
names another Python for transformers.
"""

import os
import sys
from collections.abc import Iterator

from contenders.decoding import SIZES
from contenders.protocol import Case
from figures import Figure, report
from race import Contender, race


def compare(size: str, batch: int) -> Iterator[Figure]:
    peer = Contender("transformers", "decoding", os.environ.get("TORCH_PYTHON", sys.executable))
    case = Case("inference", size, batch, "float32", tokens=16)
    ours, theirs = results = race(case, [Contender("ours", "decoding"), peer], rounds=5)
    for each in results:
        measured = f"{each.median:.3f} s ±{each.spread:.0%}; at first {each.first_seconds:.1f} s"
        yield Figure(f"{size}, batch {batch}: {each.name}", measured)
    ratio = ours.speed_up_over(theirs)
    yield Figure(f"{size}, batch {batch}: speed-up", f"{ratio:.2f}", "at least 2", ratio >= 2)


if __name__ == "__main__":
    cases = [(size, batch) for size in sys.argv[1:] or SIZES for batch in (1, 32)]
    sys.exit(report(figure for case in cases for figure in compare(*case)))
