"""What the reader of a shard gives."""

from pathlib import Path
from typing import Any, NamedTuple

from vit_jax.core.errors import UserError


class Record(NamedTuple):
    """`start` is the image's place in the shard, if it lies there as it is."""

    name: str
    image: bytes
    label: str
    group: str = ""
    start: int | None = None

    @classmethod
    def of(cls, name: str, image: bytes, label: Any, group: Any, file: Path) -> "Record":
        """`label` and `group` are numbers, texts or None."""
        label = int(label) if isinstance(label, float) and label.is_integer() else label
        if not isinstance(label, int | str | None):
            raise UserError(
                f"The label of {name} in {file} is {label!r:.40}, and not one class. Name another "
                "with columns.label. Several labels an image come from a table."
            )
        label, group = ("" if each is None else str(each) for each in (label, group))
        return cls(name, image, label, group)
