"""Semantic segmentation, as a task for the shared trainer."""

import dataclasses
from typing import Any

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from vit_jax.core.errors import UserError, check_choice, check_count, check_number, check_share
from vit_jax.core.trees import Variables
from vit_jax.data.dataset import NO_LABEL, Dataset
from vit_jax.data.image.preprocessing import Preprocessing
from vit_jax.data.loader import Batch, training_batches
from vit_jax.data.masks.augment import MaskAugmentation
from vit_jax.data.masks.dataset import MaskedDataset, open_masks
from vit_jax.models import registry, segmenters
from vit_jax.tasks import budget, heads
from vit_jax.tasks.images import ImageTask, image_config
from vit_jax.tasks.segmentation.inference import WINDOWS, Labeller
from vit_jax.tasks.segmentation.scoring import MaskEvaluator
from vit_jax.training.config import set_unset
from vit_jax.training.metrics import Mean
from vit_jax.training.task import Loss, register_task
from vit_jax.weights.adapt import computing_options
from vit_jax.weights.stored import Description, Segmenting

_SAMPLES = 4
_SIDE_OVER_CROP = 1.5


def segmentation_config() -> ConfigDict:
    """The trainer's fields and this task's. `resolution` is that of a crop."""
    config = image_config("segmentation")
    del config.preprocess["crop_fraction"]
    config.best_metric = "miou"
    config.depth_share = 1.0
    config.ignore_label = 255
    config.short_side = placeholder(int)
    config.window = "slide"
    config.augment = ConfigDict(dataclasses.asdict(MaskAugmentation()))
    config.auxiliary_weight = 0.4
    config.class_balance = 0.0
    return config


@register_task("segmentation")
class Segmentation(ImageTask):
    preprocessing: Preprocessing

    @classmethod
    def default_config(cls) -> ConfigDict:
        return segmentation_config()

    def check_given(self) -> None:
        super().check_given()
        config = self.config
        self.augment = MaskAugmentation(**config.augment)
        for field in ("ignore_label", "short_side"):
            if config[field] is not None:
                check_number(field, config[field], below=2**16)
                check_count(field, config[field], least=0)
        check_choice("window", config.window, WINDOWS)
        check_number("auxiliary_weight", config.auxiliary_weight)
        set_unset(config, depth_share=budget.depth_share())
        check_share("depth_share", config.depth_share, zero=False)
        check_share("class_balance", config.class_balance)

    def open_data(self) -> Dataset:
        data = open_masks(self.config.dataset, self.config.ignore_label, self.config.num_classes)
        if len(data.taught) < 2 and not self.saved:
            raise UserError(
                f"The training masks of {data.name} mark only one class or none, so any model "
                f"would score 100%. Check the masks, and ignore_label ({self.config.ignore_label})."
            )
        return data

    def choose_model(self, init: Description | None) -> str:
        """`model.name` may give the decoder, the backbone or both, and `init` gives the rest."""
        config = self.config
        decoder, backbone = segmenters.split_name(config.model.name or "")
        if init:
            own = segmenters.split_name(init.model)
            decoder, backbone = decoder or own[0], backbone or own[1]
        if init and init.segmenting and config.resolution is None:
            set_unset(config, short_side=init.segmenting.short_side)
        else:
            set_unset(config, resolution=budget.crop_side())
        depth = init and not init.segmenting and computing_options(init).get("depth")
        if depth and "depth" not in config.model:
            with config.unlocked():
                config.model.depth = max(round(config.depth_share * depth), 1)
        return registry.segmenter_name(decoder, backbone)

    def derive_budget(self) -> None:
        budget.derive_for_masks(self.config, self.count_macs)

    def build(self, head: heads.Head, data: Dataset | None) -> None:
        super().build(head, data)
        config = self.config
        if config.model.decoder == "upernet" and config.batch == (config.accum_steps or 1):
            raise UserError("UperNet's BatchNorm needs two images at once. Raise the batch.")
        set_unset(config, short_side=round(_SIDE_OVER_CROP * min(self.preprocessing.resolution)))
        colours = ignored = None
        if isinstance(data, MaskedDataset):
            if data.coding.colours and len(data.classes) == head.size:
                colours = [data.coding.colours[index] for index in np.argsort(head.index)]
            if data.coding.ignored_class is not None:
                ignored = int(head.index[data.coding.ignored_class])
        segmenting = Segmenting(
            config.ignore_label, config.short_side, config.window, colours, ignored
        )
        self.description = dataclasses.replace(self.description, segmenting=segmenting)

    def batches(self) -> grain.MapDataset[Batch]:
        def transform(example: tuple[Any, np.ndarray], rng: np.random.Generator) -> Batch:
            image, mask = self.augment(*example, self.preprocessing, self.config.short_side, rng)
            return {"input": image, "label": mask}

        return training_batches(
            self.train, transform, batch=self.config.batch, seed=self.config.seed
        )

    def largest_batch(self) -> Batch:
        return {
            "input": np.zeros((1, *self.preprocessing.shape), np.uint8),
            "label": np.zeros((1, *self.preprocessing.resolution), np.int16),
        }

    def prepare(self, batch: Batch, key: jax.Array) -> Batch:
        """Adds each class's weight [N, classes], which has a mean of 1 over the labelled pixels."""
        labels, classes = batch["label"], self.description.num_classes
        counts = jax.nn.one_hot(labels, classes).sum((0, 1, 2))
        weights = jnp.maximum(counts, 1) ** -self.config.class_balance
        weights *= counts.sum() / jnp.maximum((weights * counts).sum(), 1)
        return batch | {"weights": jnp.broadcast_to(weights, (len(labels), classes))}

    def loss(self, variables: Variables, batch: Batch, key: jax.Array) -> Loss:
        pixels, labels = batch["input"], batch["label"]
        logits, others, collections = self.apply(variables, pixels, key, segmenters.AUXILIARY)
        # All zeros for `NO_LABEL`.
        targets = jax.nn.one_hot(labels, logits.shape[-1]) * batch["weights"][:, None, None]
        main, *more = (optax.softmax_cross_entropy(x, targets).sum() for x in (logits, *others))
        count = (labels != NO_LABEL).sum(dtype=jnp.float32)
        right = (logits.argmax(-1) == labels).sum(dtype=jnp.float32)
        means = {"main_loss": Mean(main, count), "pixel_accuracy": Mean(right, count)}
        return Loss(main + self.config.auxiliary_weight * sum(more), count, means, collections)

    def evaluators(self) -> list[Any]:
        labeller = Labeller(self.model, self.description)
        score = MaskEvaluator(labeller, self.description, self.held_out, _SAMPLES)

        def flat(variables: Variables, mesh: Mesh) -> dict[str, Any]:
            result = score(variables, mesh)
            by_class = {f"iou/{name}": value for name, value in result.pop("iou").items()}
            return result | by_class

        return [flat] if len(self.held_out) else []
