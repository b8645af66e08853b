"""What Noisy Student and Meta Pseudo Labels share: a second data set, which has no labels."""

from typing import Any

import grain
import jax
import numpy as np

from vit_jax.core.errors import UserError
from vit_jax.core.fields import Count, Fields
from vit_jax.core.log import log
from vit_jax.data.columns import Columns
from vit_jax.data.loader import Batch, training_batches
from vit_jax.data.memory import Memory
from vit_jax.data.sources.layouts import open_dataset
from vit_jax.tasks.classification.distillation import Teacher
from vit_jax.tasks.classification.task import Classification
from vit_jax.weights.description import Description


class SourceFields(Fields):
    source: str | None = None  # A trained classifier of the same classes.
    resolution: Any = None  # The size at which the teacher sees the images. None: its own.


class SemiSupervised(Classification):
    """Beside each labelled example, a batch has `clean` and `noisy` views [ratio, H, W, C]."""

    class Config(Classification.Config, without=("augment.mixup", "augment.cutmix")):
        unlabelled: str | None = None  # More images, in any layout. It may be `dataset` itself.
        unlabelled_ratio: Count = 4  # How many of those a batch has for each labelled one.
        teacher: Any = SourceFields()

    recipe = None

    def check_given(self) -> None:
        if self.config.dataset and not self.config.unlabelled:
            raise UserError(
                "This task needs images without labels. Add --config.unlabelled=FOLDER."
            )
        super().check_given()

    def describe(self) -> Description:
        description, config = super().describe(), self.config
        if description.multi_label or config.loss == "sigmoid":
            raise UserError("Pseudo-labels need one class an image, and the softmax loss.")
        if self.data is None:
            return description
        more = open_dataset(config.unlabelled, config.tfds_data_dir, columns=Columns(target=None))
        memory = description.memory or Memory()
        # What is scored, now or later, must not be learned under a teacher's label.
        scored = self.held_out.remembered() | Memory(memory.held)
        for name in self.data.splits.keys() - {"train", "all"}:
            scored |= self.data.splits[name].remembered()
        self.unlabelled = (whole := more.whole_train()).unseen(scored)
        if not len(self.unlabelled):
            raise UserError(f"All images of {more.name} are kept for evaluation. Name others.")
        if left := len(whole) - len(self.unlabelled):
            log.info(f"{left:,} images of {more.name} are also evaluated on, and are left out.")
        log.info(f"Also training on {len(self.unlabelled):,} images without labels.")
        return description.replace(memory=memory | self.unlabelled.remembered())

    def teacher_like_student(self) -> Teacher:
        description = self.description.replace(memory=None)
        return Teacher(description, self.config.dtype, tuple(range(description.num_classes)))

    def unlabelled_row(self, example: tuple[Any, Any], rng: np.random.Generator) -> Batch:
        return {
            "clean": self.preprocessing.view(example[0]),
            "noisy": self.random_view(example[0], rng),
        }

    def batches(self) -> grain.MapDataset[Batch]:
        config, ratio = self.config, self.config.unlabelled_ratio
        order = dict(batch=ratio * config.batch, seed=config.seed + 2**32, stretch=config.stretch)
        others = training_batches(self.unlabelled, self.unlabelled_row, **order)

        def join(step: int, batch: Batch) -> Batch:
            return batch | jax.tree.map(lambda x: x.reshape(-1, ratio, *x.shape[1:]), others[step])

        return super().batches().map_with_index(join)

    def largest_batch(self) -> Batch:
        views = np.zeros((1, self.config.unlabelled_ratio, *self.preprocessing.shape), np.uint8)
        return super().largest_batch() | {"clean": views, "noisy": views}

    def count_macs(self) -> int:
        return super().count_macs() * (1 + self.config.unlabelled_ratio)


def flat(x: Any) -> Any:
    """[N, ratio, ...] -> [N * ratio, ...]."""
    return x.reshape(-1, *x.shape[2:])


def side_by_side(batch: Batch) -> Any:
    """[N * (1 + ratio), H, W, C]: each labelled view, and then its noisy ones, on one device."""
    return flat(jax.numpy.concatenate([batch["input"][:, None], batch["noisy"]], 1))
