"""What lets a run resume whose config was made from defaults that have changed since.

A launch by a recipe's name needs none of this, since only its overrides are compared. A config file
or object that builds on a recipe does not tell which of its values the user chose.
"""

from collections.abc import Mapping
from typing import Any

# Each field's former default and today's, in the recipe `finetune`. `video` lost its flip too.
_CHANGED: dict[str, tuple[Any, Any]] = {
    "optimizer": ("sgd", "adamw"),
    "head_lr_scale": (10.0, None),
    "layer_decay": (1.0, None),
    "label_smoothing": (0.0, None),
    "warmup_share": (0.05, 0.1),
    "augment.flip": (True, False),
    "augment.min_crop_area": (0.5, 1.0),
}


def has_former_defaults(resolved: Mapping[str, Any]) -> bool:
    return "use_best" not in resolved  # It came with today's.


def is_new_default(field: str, then: Any, now: Any) -> bool:
    return _CHANGED.get(field) == (then, now)
