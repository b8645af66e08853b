"""A linear probe: the best head for a model's features as they are.

Fine-tuning starts from it. A new head would first send the backbone gradients that are mostly
noise, and so spoil its features (Kumar et al., 2022).
"""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax.sharding import Mesh

from vit_jax.core.errors import UserError
from vit_jax.core.log import log
from vit_jax.core.trees import Variables, is_within, named_leaves
from vit_jax.data.dataset import Examples
from vit_jax.data.loader import Batch
from vit_jax.layers.roles import Roles
from vit_jax.runtime import hosts
from vit_jax.tasks.classification import logistic
from vit_jax.tasks.common import losses
from vit_jax.tasks.common.consulted import without_teacher
from vit_jax.tasks.common.features import features_and_output
from vit_jax.training.evaluation import Collector
from vit_jax.training.optim.freezing import trainable_names
from vit_jax.weights.description import HEAD, Arrays, Description

_LAYERS = (HEAD, HEAD + "distillation/")  # A distilled model averages these two.
_MARGIN = 0.01  # Of accuracy, by which the probe must beat a head that was kept.


def obstacle(abstract: Variables, frozen: Sequence[str], roles: Roles) -> str | None:
    """Why a model with these variables can get no probe, if it cannot."""
    leaves = named_leaves(abstract)
    head = {name for name in leaves if name.startswith(HEAD)}
    linear = [layer + part for layer in _LAYERS for part in ("kernel", "bias")]
    if head not in (set(linear[:2]), set(linear)) or leaves[HEAD + "kernel"].ndim != 2:
        return "the model's last layer is not a Dense named `head`"
    trained = trainable_names(named_leaves(abstract["params"]), frozen, roles)
    return None if head <= {f"params/{name}" for name in trained} else "the head is frozen"


class Probe:
    """Call it with the variables and the mesh."""

    def __init__(
        self,
        model: nn.Module,
        description: Description,
        examples: Examples,
        batch: int,
        criterion: logistic.Criterion,
    ) -> None:
        view = description.preprocessing

        def transform(example: tuple[Any, Any]) -> Batch:
            return {"input": view.view(example[0]), "label": losses.as_row(example[1], description)}

        def measure(variables: Variables, batch: Batch) -> dict[str, jax.Array]:
            own = without_teacher(variables)
            found, logits = features_and_output(model, own, view.normalize(batch["input"]))
            right = losses.top_is_right(logits, batch["label"])
            return {"features": found, "label": batch["label"], "right": right}

        self._description, self._count, self._criterion = description, len(examples), criterion
        self._class_layers = [f"params/{x}" for x in getattr(model, "class_layers", ())]
        self._collector = Collector(examples, transform, measure, batch=batch)

    def __call__(self, variables: Variables, mesh: Mesh) -> tuple[Arrays, float]:
        """The head's new arrays, by name, and the accuracy that is to be expected of it."""
        plural = self._description.preprocessing.media.plural
        log.info(f"Fitting a linear probe to the features of {self._count:,} training {plural}.")
        rows = self._collector.rows(variables, mesh)
        x, labels = rows["features"], rows["label"]
        if not np.isfinite(x).all():
            raise UserError("The model's features are not finite, so its weights are of no use.")
        leaves = named_leaves(variables)
        layers = [layer for layer in _LAYERS if layer + "kernel" in leaves]
        fitted = logistic.fit(x, labels, self._description.num_classes, self._criterion)
        head, accuracy, old_accuracy = hosts.from_leader((*fitted, rows["right"].mean()))
        if hosts.whole(leaves[HEAD + "kernel"]).any():
            is_better = accuracy > old_accuracy + _MARGIN
            log.info(
                f"On those the checkpoint's own head gets {old_accuracy:.1%} right, and the probe "
                f"{accuracy:.1%} in cross-validation. The run starts from "
                f"{'the probe' if is_better else 'the former'}."
            )
            if not is_better:
                return {}, float(old_accuracy)
        # Any other layer that adds to the logits, as VOLO has, must not disturb the probe's.
        others = [name for name in leaves if is_within(name, self._class_layers)]
        arrays = {name: np.zeros(leaves[name].shape, leaves[name].dtype) for name in others}
        arrays |= {layer + part: x for layer in layers for part, x in head._asdict().items()}
        return arrays, float(accuracy)
