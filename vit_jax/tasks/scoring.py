"""Scores a classifier, the same way during training and for `evaluate`."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from vit_jax import meshes
from vit_jax.data.dataset import Dataset, Examples
from vit_jax.data.layouts import open_dataset
from vit_jax.data.loader import Batch
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.errors import UserError
from vit_jax.files import PathLike
from vit_jax.log import log
from vit_jax.tasks.heads import place_classes
from vit_jax.training.evaluation import Evaluator
from vit_jax.trees import Variables
from vit_jax.weights import Pretrained
from vit_jax.weights.stored import Description

# (logits [N, classes], targets [N, classes]) -> losses [N].
LOSSES: dict[str, Callable[[jax.Array, jax.Array], Any]] = {
    "softmax": optax.softmax_cross_entropy,
    "sigmoid": lambda logits, targets: optax.sigmoid_binary_cross_entropy(logits, targets).sum(-1),
}


def evaluator(
    model: nn.Module, preprocessing: Preprocessing, examples: Examples, batch: int, loss: str
) -> Evaluator:
    def transform(example: tuple[Any, int]) -> Batch:
        return {"image": preprocessing.pixels(example[0]), "label": example[1]}

    def measure(variables: Variables, batch: Batch) -> dict[str, jax.Array]:
        images, labels = preprocessing.normalize(batch["image"]), batch["label"]
        logits = jnp.float32(model.apply(variables, images, train=False))
        return {
            "accuracy": (logits.argmax(-1) == labels) & ~jnp.isnan(logits).any(-1),
            "loss": LOSSES[loss](logits, jax.nn.one_hot(labels, logits.shape[-1])),
        }

    return Evaluator(examples, transform, measure, batch=batch)


def evaluate(
    net: Pretrained,
    dataset: PathLike,
    *,
    split: str | None = None,
    batch: int | None = None,
    tfds_data_dir: PathLike | None = None,
) -> dict[str, float]:
    """The `accuracy` (0 to 1), the softmax `loss` and the `count` of examples, on all devices.

    Args:
      net: from `load`.
      dataset: a folder, a table, "tfds:NAME" or "digits".
      split: by default "test", or else "val". Data without either is evaluated whole, unless `net`
        was trained on it: then only the slice that training held out.
      batch: does not change the result.
      tfds_data_dir: where TFDS keeps its data sets.
    """
    description = net._description
    if not description.num_classes:
        raise UserError("This model has no head, so it cannot classify. Fine-tune it first.")
    data = open_dataset(dataset, tfds_data_dir)
    split = split or _default_split(data, description)
    examples = data.split(split)
    if not len(examples):
        raise UserError(f"The split {split!r} of {data.name} is empty.")
    examples = examples.relabel(place_classes(data, description, examples.classes_present()))
    mesh = meshes.create_mesh()
    if batch is None:
        batch = mesh.size * (8 if jax.default_backend() == "cpu" else 64)
    score = evaluator(net.model, net.preprocess, examples, batch, "softmax")
    net._warn_if_untrained()
    log.info(f"Evaluating the {len(examples):,} images of {data.name}, split {split!r}.")
    return score(meshes.place(net.variables, meshes.replicated(mesh)), mesh)


def _default_split(data: Dataset, model: Description) -> str:
    split = data.first_split("test", "val", "all", "train")
    if split in ("test", "val"):
        return split
    if data.fingerprint() == model.data_fingerprint:
        return "holdout"
    if model.data_fingerprint and data.classes == model.labels:
        log.warning(
            f"{data.name} has the model's classes but not exactly its training files, so all of it "
            "is evaluated. If the model was trained on most of it, add --split=holdout."
        )
    return split
