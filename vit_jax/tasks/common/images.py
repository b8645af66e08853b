"""A task on labelled files, in any layout that the readers know."""

import math
from collections.abc import Mapping
from typing import Any

import grain
import jax
import numpy as np
from ml_collections import ConfigDict
from PIL import Image

from vit_jax.core.errors import UserError
from vit_jax.core.fields import Count, Fields, Number, Several, Share
from vit_jax.core.log import log
from vit_jax.data import leaks, stretches, summary
from vit_jax.data.columns import Columns, LabelColumns
from vit_jax.data.dataset import Dataset, Examples, can_choose_by
from vit_jax.data.image.augment import Augmentation
from vit_jax.data.image.preprocessing import Preprocessing
from vit_jax.data.input_format import InputFormat
from vit_jax.data.loader import Batch, training_batches
from vit_jax.data.media import IMAGES
from vit_jax.data.sources.layouts import open_dataset
from vit_jax.data.sources.places import locate
from vit_jax.data.sources.tfds import is_tfds
from vit_jax.data.summary import Inspection
from vit_jax.models.common import shapes
from vit_jax.tasks.common import inspecting, losses
from vit_jax.tasks.common.classes import Classes, choose_classes, classes_on_resume
from vit_jax.tasks.common.resolving import resolve_preprocessing
from vit_jax.tasks.common.task import ModelTask
from vit_jax.training.config import check_stated, derive_steps, set_unset
from vit_jax.weights.description import Description

_EVALUATING_SHARE = 0.1  # Of the time that training takes.
FEWEST_EVALUATIONS, _MOST_EVALUATIONS = 2, 10
PASSES_PER_STEP = 3  # Training on an example costs as much as so many forward passes.


class FileColumns(LabelColumns):
    file: str | None = None  # The column of the files. None: found by the table's contents.


class PixelFields(Fields):
    channels: Count | None = None  # 1 for grey, or 3 for colour. None: from `init` or the data.
    mean: Several[Number] | None = None  # Subtracted from pixels in [0, 1]: one value, or three.
    std: Several[Number] | None = None  # Divides the pixels after that.
    interpolation: str | None = None  # `bilinear`, `bicubic` or `nearest`.
    # 0 resizes the whole image. Otherwise this share of the centre is cropped: 0.875 is 224 of 256.
    crop_fraction: Share | None = None
    value_range: Several[Number] | None = None  # The values of black and white beyond 8 bits.


class ImageTask(ModelTask):
    """It reads and divides `dataset`, and its batches hold `input` and `label`. Add a loss.

    An `input` is uint8 until `self.preprocessing.normalize` takes it to the model's floats.

    Attributes:
      train, held_out: the examples, whose labels are indices into the model's classes.
    """

    class Config(ModelTask.Config, without=("augment.mixup", "augment.cutmix")):
        tfds_data_dir: str | None = None  # Where TFDS keeps its data sets.
        columns: FileColumns = FileColumns()
        train_examples: Count | None = None  # Train on a sample of this size. None: on all.
        eval_examples: Count | None = None  # Evaluate on a sample of this size during the run.
        # Consecutive examples that are shuffled as one. None: 32 for TFDS in a bucket, or else 1.
        stretch: Count | None = None
        num_classes: Count | None = None  # None: counted in the data. If given, it is checked.
        init_grid: Any = None  # An `.npz` file's grid of position embeddings, if it is not square.
        reset_head: bool = False  # Start a new head, even if `init` has the same classes.
        keep_head: bool = False  # Keep the head of `init`, and read the labels as its classes.
        resolution: Any = None  # 384, or 256x384 (height x width). None: from `init` or the data.
        preprocess: PixelFields = PixelFields()
        augment: Fields = Augmentation()

    unit = "images"
    train: Examples
    held_out: Any = ()  # A plan has none.

    def check_given(self) -> None:
        super().check_given()
        if self.config.get("keep_head") and self.config.reset_head:
            raise UserError("keep_head and reset_head contradict each other. Set one to false.")
        self.augment: Any = type(self.Config.augment)(**self.config.augment)

    def is_stated(self) -> bool:
        # Where the size of an input is left to the data, the data is needed after all.
        sized = self.is_sized() or self.config.init or not self.config.dataset
        counts = (field for field in ("num_classes", "train_size") if field in self.config)
        return bool(self.has_fields(*counts) and sized)

    def is_sized(self) -> bool:
        return self.config.resolution is not None

    def open_data(self) -> Dataset:
        columns, media = Columns.of_run(self.config, self.saved), self.input_format.media
        return open_dataset(self.given_dataset(), self.config.tfds_data_dir, media, columns)

    def resolve_input(self, train: Examples | None) -> None:
        """Fills in the config's fields of preprocessing, from `init` or from the data."""
        resolve_preprocessing(self.config, self.earlier, train)

    def make_preprocessing(self) -> InputFormat:
        fields = self.config.preprocess.to_dict()
        if self.saved:  # The config of a run of 0.1.0 lacks it.
            fields["value_range"] = self.earlier.preprocessing.value_range
        return Preprocessing(self.config.resolution, **fields)

    def describe(self) -> Description:
        config, data, about = self.config, self.data, {}
        if data is None:
            size = config.get("num_classes", 0)
            same = self.continues and self.earlier.num_classes == size
            self.classes = Classes(size, None, np.zeros(0), kept=same)
        else:
            about = self._take_examples(data.trained_on(config.train_split))
        if not self.saved:
            self.resolve_input(None if data is None else self.train)
        self.preprocessing, self.keeps_head = self.make_preprocessing(), self.classes.kept
        about |= dict(num_classes=self.classes.size, labels=self.classes.labels)
        return self.new_description(**about)

    def derive(self) -> None:
        """A subclass that derives the batch or the length does so before it calls this."""
        config, steps = self.config, derive_steps(self.config)
        if config.eval_examples and config.eval_examples < len(self.held_out):
            log.info(f"Evaluating on {config.eval_examples:,} of {len(self.held_out):,} examples.")
            self.held_out = self.held_out.sample(config.eval_examples)
        if len(self.held_out):
            self.held_out = self.held_out.relabel(self.classes.index)
        if config.use_best and len(self.held_out):
            passes = PASSES_PER_STEP * steps * config.batch
            affordable = int(_EVALUATING_SHARE * passes / len(self.held_out))
            count = min(max(affordable, FEWEST_EVALUATIONS), _MOST_EVALUATIONS)
            set_unset(config, eval_every=max(math.ceil(steps / count), 1))
        if config.augment.get("flip") and self.classes.size and self.data and not self.saved:
            log.info(
                "Half of the examples are mirrored. If that changes a class, set "
                "augment.flip=false."
            )

    def count_macs(self) -> int:
        return shapes.measure(self.model, self.preprocessing.shape).macs

    def random_view(self, item: Any, rng: np.random.Generator) -> Any:
        """One example's `input` in training, such as uint8 [H, W, C]. Draw only from `rng`."""
        return self.augment(item, self.preprocessing, rng)

    def as_row(self, example: tuple[Any, Any], rng: np.random.Generator) -> Batch:
        """One example, as a training batch holds it."""
        label = losses.as_row(example[1], self.description)
        return {"input": self.random_view(example[0], rng), "label": label}

    def batches(self) -> grain.MapDataset[Batch]:
        order = dict(seed=self.config.seed, repeats=getattr(self.augment, "repeats", 1))
        order |= dict(batch=self.config.batch, stretch=self.config.stretch)
        return training_batches(self.train, self.as_row, **order)

    def largest_batch(self) -> Batch:
        blank, label = self.preprocessing.blank(), np.int32(0)
        row = {"input": blank, "label": losses.as_row(label, self.description)}
        if type(self).as_row is not ImageTask.as_row:  # Its rows may hold anything.
            row = self.as_row((blank, label), np.random.default_rng(0))
        return jax.tree.map(lambda x: np.asarray(x)[None], row)

    def evaluators(self) -> list[Any]:
        net = self.Predictor(self.model, {}, self.description)
        return [net.evaluator(self.held_out, self.config.batch_eval)] if len(self.held_out) else []

    @classmethod
    def suits(cls, dataset: str, fields: Mapping[str, Any]) -> float:
        media = cls.input_format.media
        if dataset == "digits" or is_tfds(dataset):
            return media == IMAGES
        root = path if (path := locate(dataset, "")).is_dir() else path.parent
        # Images may also be packed into other files.
        return sum(map(media.owns, media.find(root))) or 0.5 * (media == IMAGES)

    @classmethod
    def inspect(cls, config: ConfigDict) -> Inspection:
        data = cls(config).open_data().trained_on(config.train_split)
        return inspecting.inspect(data, cls.input_format(), cls.draw_label)

    @staticmethod
    def draw_label(picture: Image.Image, label: Any, data: Any) -> Image.Image:
        """For the samples that `inspect` shows."""
        return picture

    def _take_examples(self, data: Dataset) -> dict[str, Any]:
        """Sets `train`, `held_out` and `classes`, and gives what a description says of the data."""
        config, earlier = self.config, self.earlier
        past = leaks.Past.of(self.saved, earlier.memory if earlier and not self.saved else None)
        self.data = data = data.knowing(past.memory_for(fingerprint := data.fingerprint()))
        whole, held_out = self.divide(data)
        train = _sample(whole, config.train_examples)
        self.classes = self.find_classes(data, whole)
        if not self.saved:
            counts = dict(train_size=len(train), num_classes=self.classes.size)
            check_stated(config, **{field: x for field, x in counts.items() if field in config})
        is_holdout = data.is_slice_of_train(config.eval_split)
        found = leaks.check_run(train, held_out, past, fingerprint, config, is_holdout=is_holdout)
        self.train = train.relabel(self.classes.index)
        # A run that began without the field keeps its order.
        in_stretches = stretches.is_remote(train) and not self.saved
        if "stretch" in config:
            set_unset(config, stretch=stretches.USUAL if in_stretches else 1)
        self.held_out, self.seen = found.scored, found.seen
        summary.log_run(data.summary(), train, self.held_out, config.eval_split)
        if not len(self.held_out):
            log.warning(f"{data.name} has no example that is not trained on, so none is evaluated.")
        if config.use_best and not (len(self.held_out) and can_choose_by(config.eval_split)):
            log.info(f"Nothing is chosen by the split {config.eval_split!r}: the last step counts.")
            config.use_best = False
        about = dict(data_fingerprint=found.fingerprint, memory=found.memory, columns=data.columns)
        return about | {"multi_label": data.multi_label and self.classes.size > 0}

    def find_classes(self, data: Dataset, train: Examples) -> Classes:
        """A task whose config has no `num_classes` has none."""
        config, earlier = self.config, self.earlier
        if "num_classes" not in config:
            return Classes(0, None, np.arange(len(data.classes)), kept=self.continues)
        if self.saved:
            return classes_on_resume(data, earlier)
        may_keep = self.continues and type(earlier.preprocessing) is self.input_format
        offered = earlier if may_keep and not config.get("reset_head") else None
        return choose_classes(data, train, offered, keep=config.get("keep_head", False))

    def divide(self, data: Dataset) -> tuple[Examples, Examples]:
        """The examples to train on and to evaluate on. It fills in `eval_split`."""
        config = self.config
        if config.eval_split is not None:
            return data.for_training(config.eval_split)
        config.eval_split = data.first_split("val", *(() if config.use_best else ("test",)))
        if not len((parts := data.for_training(config.eval_split))[1]):  # `init` has seen it all.
            config.eval_split = data.first_split("test")
            return data.for_training(config.eval_split)
        return parts


def _sample(train: Examples, count: int | None) -> Examples:
    if count and count > len(train):
        log.warning(f"train_examples is {count:,}, but there are only {len(train):,} to use.")
    return train.sample(count) if count and count < len(train) else train
