"""Semantic segmentation, as a task for the shared trainer."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from PIL import Image
from pydantic import Field

from vit_jax.core.errors import UserError
from vit_jax.core.fields import Amount, Fields, PositiveShare, Share, Whole, one_of
from vit_jax.core.trees import Variables
from vit_jax.data.dataset import NO_LABEL, Dataset
from vit_jax.data.loader import Batch
from vit_jax.data.masks.augment import MaskAugmentation
from vit_jax.data.masks.dataset import has_masks, open_masks
from vit_jax.data.sources.tfds import is_tfds
from vit_jax.models.common.inheriting import backbone_in, computing_options
from vit_jax.models.common.registry import find_model, split_name
from vit_jax.models.heads.segmenters.model import AUXILIARY
from vit_jax.runtime import hardware
from vit_jax.tasks.common.budget import derive_small_batches
from vit_jax.tasks.common.images import ImageTask
from vit_jax.tasks.segmentation.drawing import tinted
from vit_jax.tasks.segmentation.inference import WINDOWS, Labeller
from vit_jax.tasks.segmentation.predictor import MaskPredictor
from vit_jax.tasks.segmentation.scoring import MaskEvaluator
from vit_jax.tasks.segmentation.settings import Segmenting
from vit_jax.training.config import set_unset
from vit_jax.training.metrics import Mean
from vit_jax.training.task import Loss, register_task
from vit_jax.weights.description import Description

_SAMPLES = 4
_SIDE_OVER_CROP = 1.5
_CPU_MACS_PER_CORE = 10e12  # Of the forward passes. A constant, so that a command gives one run.

_PixelValue = Annotated[Whole, Field(lt=2**16)]


@register_task("segmentation")
class Segmentation(ImageTask):
    """The config's `resolution` is that of a training crop."""

    class Config(
        ImageTask.Config, without=("tfds_data_dir", "columns", "preprocess.crop_fraction")
    ):
        best_metric: str | None = "miou"
        augment: Fields = MaskAugmentation()
        # The share of the blocks to keep, if `init` is a classifier and `model.depth` is not given.
        depth_share: PositiveShare | None = 1.0
        ignore_label: _PixelValue | None = 255  # The masks' value for pixels that have no label.
        # Images are first scaled to this shorter side. 0: not at all. None: 1.5 times a crop's.
        short_side: _PixelValue | None = None
        # `slide` evaluates an image crop by crop, and `whole` in one pass.
        window: Annotated[str, one_of(WINDOWS)] = "slide"
        auxiliary_weight: Amount = 0.4  # The weight of each auxiliary head's loss.
        # How much more the pixels of rare classes count. With 0 every pixel counts the same, and
        # with 1 every class in a batch does.
        class_balance: Share = 0.0

    Predictor = MaskPredictor
    recipe = "segment"

    def open_data(self) -> Dataset:
        data = open_masks(self.given_dataset(), self.config.ignore_label, self.config.num_classes)
        if len(data.taught) < 2 and not self.saved:
            raise UserError(
                f"The training masks of {data.name} mark only one class or none, so any model "
                f"would score 100%. Check the masks, and ignore_label ({self.config.ignore_label})."
            )
        return data

    def choose_model(self) -> str:
        config, init, on_cpu = self.config, self.earlier, hardware.platform() == "cpu"
        decoder, backbone = split_name(super().choose_model())
        if self.continues and config.resolution is None:
            set_unset(config, short_side=Segmenting.of(init).short_side)
        else:
            set_unset(config, resolution=224 if on_cpu else 512)
        # A short run gains more from further steps than from the last blocks.
        set_unset(config, depth_share=2 / 3 if on_cpu else 1.0)
        depth = init and not self.continues and computing_options(init).get("depth")
        if depth and "depth" not in config.model:
            with config.unlocked():
                config.model.depth = max(round(config.depth_share * depth), 1)
        if not decoder and self.continues:
            decoder = backbone_in(init)["head"]
        if not decoder and find_model(backbone).kind.gives in self.Predictor.reads:
            return backbone
        is_isotropic = getattr(find_model(backbone).kind, "isotropic", False)
        decoder = decoder or ("setr_naive" if is_isotropic else "upernet")
        return f"{decoder}_{backbone}"

    def describe(self) -> Description:
        config, description = self.config, super().describe()
        set_unset(config, short_side=round(_SIDE_OVER_CROP * min(self.preprocessing.resolution)))
        colours = ignored = None
        if self.data:
            coding, index = self.data.coding, self.classes.index
            if coding.colours and len(self.data.classes) == self.classes.size:
                colours = [coding.colours[each] for each in np.argsort(index)]
            if coding.ignored_class is not None:
                ignored = int(index[coding.ignored_class])
        sizes = config.ignore_label, config.short_side, config.window
        return Segmenting(*sizes, colours, ignored).into(description)

    def derive(self) -> None:
        def on_cpu(cores: int) -> int:
            return min(int(_CPU_MACS_PER_CORE * cores / self.count_macs()), 40 * config.train_size)

        config = self.config
        crops = min(max(100 * config.train_size, 16_000), 640_000)
        derive_small_batches(config, "crops", crops, on_cpu)
        if config.model.get("decoder") == "upernet" and config.batch == (config.accum_steps or 1):
            raise UserError("UperNet's BatchNorm needs two images at once. Raise the batch.")
        super().derive()

    @classmethod
    def suits(cls, dataset: str, fields: Mapping[str, Any]) -> float:
        is_folder = dataset != "digits" and not is_tfds(dataset)
        return math.inf if is_folder and has_masks(dataset) else 0

    @staticmethod
    def draw_label(picture: Image.Image, label: Any, data: Any) -> Image.Image:
        return tinted(picture, label, len(data.classes), data.coding.colours)

    def as_row(self, example: tuple[Any, Any], rng: np.random.Generator) -> Batch:
        image, mask = self.augment(*example, self.preprocessing, self.config.short_side, rng)
        return {"input": image, "label": mask}

    def largest_batch(self) -> Batch:
        mask = np.zeros((1, *self.preprocessing.resolution), np.int16)
        return {"input": self.preprocessing.blank()[None], "label": mask}

    def prepare(self, batch: Batch, key: jax.Array) -> Batch:
        """Adds each class's weight [N, classes], which has a mean of 1 over the labelled pixels."""
        labels, classes = batch["label"], self.description.num_classes
        counts = jax.nn.one_hot(labels, classes).sum((0, 1, 2))
        weights = jnp.maximum(counts, 1) ** -self.config.class_balance
        weights *= counts.sum() / jnp.maximum((weights * counts).sum(), 1)
        return batch | {"weights": jnp.broadcast_to(weights, (len(labels), classes))}

    def loss(self, variables: Variables, batch: Batch, key: jax.Array) -> Loss:
        images, labels = self.preprocessing.normalize(batch["input"]), batch["label"]
        logits, collections = self.apply(variables, images, key=key, sown=AUXILIARY)
        others = jax.tree.leaves(collections.pop(AUXILIARY, ()))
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
