"""How large a user's input may be. Each is above any real file, and stops a false one early."""

from vit_jax.core.errors import UserError
from vit_jax.core.machine import usable_memory

IMAGE_PIXELS = 250_000_000  # A phone's camera has up to 200 million.
INPUT_PIXELS = 4096 * 4096  # Of a model's resolution.
LINE_CHARACTERS = 2**24  # A long novel has 3 million.
JSON_BYTES = 2**28
LABEL_BYTES = 2**31  # Of a JSON file of boxes. COCO's largest has 470 million.
BLOCKS = 1024  # The most blocks that a model's file may declare.
SIZE = 2**20  # The most for any other size in that file.
_ALWAYS_UNPACKED, _MOST_SHRINKING = 2**28, 200


def check_unpacked(name: object, unpacked: int, packed: int) -> None:
    """For what is unpacked into the memory."""
    check_shrinking(name, unpacked, packed)
    check_fits(name, unpacked)


def check_shrinking(name: object, unpacked: int, packed: int) -> None:
    """Text and images shrink tenfold, and weights hardly at all."""
    if unpacked > max(_ALWAYS_UNPACKED, _MOST_SHRINKING * packed):
        raise UserError(
            f"{name} unpacks to over {_MOST_SHRINKING} times its size, which no real data does. "
            "If it is real, store it uncompressed."
        )


def check_fits(name: object, size: int) -> None:
    if size > (memory := usable_memory()):
        raise UserError(
            f"{name} declares {size / 2**30:,.1f} GiB, and this machine has {memory / 2**30:.1f}."
        )
