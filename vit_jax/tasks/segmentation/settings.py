"""What a segmenter's description holds beyond that of any model."""

import dataclasses
from collections.abc import Sequence

from vit_jax.weights.description import Description


@dataclasses.dataclass(frozen=True)
class Segmenting:
    """How a segmenter was trained, and so how it is used.

    Attributes:
      short_side: images are scaled to have this shorter side; 0 leaves them as they are.
      window: "slide" or "whole".
      colours: of the classes, if the data gave them.
      ignored_class: one that only holds the place of `ignore_label`, and is never predicted.
    """

    ignore_label: int | None = 255
    short_side: int = 0
    window: str = "slide"
    colours: Sequence[Sequence[int]] | None = None
    ignored_class: int | None = None

    @classmethod
    def of(cls, description: Description) -> "Segmenting":
        """Another library's model sees whole images, at its processor's size."""
        usual = dict(short_side=min(description.preprocessing.resolution), window="whole")
        return cls(**description.extras.get("segmenting", usual))

    def into(self, description: Description) -> Description:
        return description.replace(
            extras={**description.extras, "segmenting": dataclasses.asdict(self)}
        )
