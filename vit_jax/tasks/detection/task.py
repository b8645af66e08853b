"""Object detection, as a task for the shared trainer."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import grain
import numpy as np
from flax.traverse_util import flatten_dict
from jax.sharding import Mesh
from ml_collections import ConfigDict
from PIL import Image

from vit_jax.core.errors import UserError, a_few
from vit_jax.core.fields import Amount, Fields
from vit_jax.core.log import log
from vit_jax.core.trees import Variables, is_within, named_leaves
from vit_jax.data.boxes import canvas as canvases
from vit_jax.data.boxes.augment import BoxAugmentation, blank_objects
from vit_jax.data.boxes.dataset import has_boxes
from vit_jax.data.columns import Columns
from vit_jax.data.dataset import Dataset, Examples
from vit_jax.data.loader import Batch, training_batches
from vit_jax.data.summary import Inspection
from vit_jax.layers.roles import Roles
from vit_jax.models.common.inheriting import backbone_in, computing_options
from vit_jax.models.common.registry import find_model
from vit_jax.models.heads.detectors.base import Detector
from vit_jax.tasks.common import inspecting
from vit_jax.tasks.common.budget import derive_small_batches
from vit_jax.tasks.common.classes import Classes, choose_classes, place_classes
from vit_jax.tasks.common.images import FileColumns
from vit_jax.tasks.detection.drawing import with_labels
from vit_jax.tasks.detection.predictor import IDS, BoxPredictor
from vit_jax.tasks.detection.steps import BoxTask
from vit_jax.training.config import set_unset
from vit_jax.training.task import register_task
from vit_jax.weights.description import Description

_USUAL_HEAD, _WITH_MASKS = "atss", "cascade_rcnn"
_FIRST_LAYERS = ("backbone/embedding*", "backbone/*stage_0_*")
_PLANNED_SLOTS = 100
_SAMPLE_SIDE = 480
# Multiply-adds of the forward passes for each core of a CPU, with a new head and with a trained
# one. They are constants and not timings, so that a command gives one run.
_NEW_MACS, _TRAINED_MACS = 5e12, 13e12


class BoxColumns(FileColumns):
    # How a table gives a box: `xyxy`, `xywh`, `cxcywh` or `yxyx`. None: by its columns' names.
    box: str | None = None
    # Whether boxes were drawn on a photo `upright`, or as it is `stored`. None: as the labels show.
    frame: str | None = None


@register_task("detection")
class Detection(BoxTask):
    """The config's `resolution` has the shorter side of an image, and the most for its longer."""

    class Config(BoxTask.Config, without=("tfds_data_dir", "stretch")):
        best_metric: str | None = "ap"
        columns: BoxColumns = BoxColumns()
        augment: Fields = BoxAugmentation()
        # Learn masks too. None: if the data has them, and the model is Cascade or has them.
        masks: bool | None = None
        # A factor on the rate of the classes' layers. None: 10 if only they are new, and else 1.
        class_lr_scale: Amount | None = 1.0
        # The same for DETR's mask head. None: 10 if it is new on a trained detector, and else 1.
        mask_lr_scale: Amount | None = 1.0

    Predictor = BoxPredictor
    recipe = "detect"
    train: Any

    def open_data(self) -> Dataset:
        return self.Predictor.reader(self.given_dataset(), Columns.of_run(self.config, self.saved))

    def choose_head(self) -> str:
        old = self.earlier and backbone_in(self.earlier)["head"]
        heirs = (
            x for x in (old, "detr") if old and _is_detector(x) and find_model(x).takes_head(old)
        )
        return next(heirs, _WITH_MASKS if self.config.masks else _USUAL_HEAD)

    def find_classes(self, data: Dataset, train: Examples) -> Classes:
        earlier = self.earlier
        if self.saved:
            return Classes(earlier.num_classes, earlier.labels, place_classes(data, earlier), True)
        may_keep = self.continues and not (self.has_new_head or self.config.reset_head)
        offered = earlier if may_keep else None
        if self.config.keep_head:
            return choose_classes(data, train, offered, keep=True)
        if untrained := sorted({*range(len(data.classes))} - {*train.classes_present().tolist()}):
            names = a_few(data.classes[index] for index in untrained)
            log.warning(f"No training image of {data.name} has these classes: {names}.")
        if offered and sorted(offered.names) == sorted(data.classes):
            return Classes(offered.num_classes, offered.names, place_classes(data, offered), True)
        return Classes(len(data.classes), data.classes, np.arange(len(data.classes)), False)

    def new_description(self, **fields: Any) -> Description:
        if not self.saved:
            spec = find_model(self.config.model.name)
            inherited = {} if self.has_new_head else computing_options(self.earlier)
            usual = {**spec.defaults, **inherited, **self.head_options}
            if "masks" in self.config:
                self._choose_masks(spec.name, usual)
            self._make_room(getattr(spec.kind, "capacities", ()), usual)
        if self.saved or (self.classes.kept and self.earlier.task):
            fields["extras"] = self.earlier.extras
        elif self.data and not self.classes.kept:
            fields["extras"] = self.extras()
        return super().new_description(**fields)

    def extras(self) -> dict[str, Any]:
        """What the description of a model for these classes holds besides."""
        return {IDS: [self.data.ids[name] for name in self.data.classes]}

    def derive(self) -> None:
        def on_cpu(cores: int) -> int:
            macs = cores * (
                _NEW_MACS * self.model.cpu_effort if self.has_new_head else _TRAINED_MACS
            )
            macs /= 2 if config.get("masks") and not self.has_new_head else 1  # It learns fast.
            macs *= 2 if config.dtype == "bfloat16" else 1
            return min(int(macs / self.count_macs()), 24 * size)

        config, size = self.config, self.count_views()
        self._check_room()
        usual = min(max(50 * size, 16_000), 12 * max(size, 100_000))
        derive_small_batches(config, self.unit, usual, on_cpu)
        set_unset(config, freeze_batch_norm=bool(config.init))
        set_unset(config, head_lr_scale=(5.0 if config.init else 1.0))
        set_unset(config, class_lr_scale=1.0 if self.has_new_head or self.keeps_head else 10.0)
        has_masks = any(name.startswith("params/mask_head/") for name in self.first_arrays)
        if "mask_lr_scale" in config:
            set_unset(config, mask_lr_scale=1.0 if self.has_new_head or has_masks else 10.0)
        rate = self.model.usual_rate / config.head_lr_scale
        set_unset(config, base_lr=float(f"{rate:.3g}"))
        params = named_leaves(self.abstract_variables["params"])
        first = [x for x in _FIRST_LAYERS if any(is_within(name, [x]) for name in params)]
        set_unset(config, frozen=tuple(first) if config.init and not config.lora.rank else ())
        super().derive()

    def count_views(self) -> int:
        """How many examples make a pass over the data."""
        return self.config.train_size

    def roles(self) -> Roles:
        roles, scale = super().roles(), self.config.class_lr_scale
        rates = dict.fromkeys(self.model.class_layers, scale)
        rates["mask_head"] = self.config.get("mask_lr_scale", 1.0)
        return dataclasses.replace(roles, rates={**roles.rates, **rates})

    def batches(self) -> grain.MapDataset[Batch]:
        how = dict(batch=self.config.batch, seed=self.config.seed)
        parts = {canvas: self.train.take(places) for canvas, places in self._canvases.items()}
        streams = [
            training_batches(x, functools.partial(self.row_on, k), **how) for k, x in parts.items()
        ]
        return grain.MapDataset.mix(streams, [*map(len, parts.values())])

    def largest_batch(self) -> Batch:
        canvas = max(self._canvases, key=np.prod)
        row: Batch = canvases.padded(
            self.preprocessing.decode(Image.new("L", (1, 1))), canvas, self.preprocessing
        )
        row |= blank_objects(self._slots, self.model.mask_side) | {"seed": np.uint32(0)}
        return {name: np.asarray(x)[None] for name, x in row.items()}

    def evaluators(self) -> list[Any]:
        def flat(score: Any, variables: Variables, mesh: Mesh) -> dict[str, Any]:
            result = score(variables, mesh)
            return {name: x for name, x in flatten_dict(result, sep="/").items() if not np.isnan(x)}

        return [functools.partial(flat, each) for each in super().evaluators()]

    @classmethod
    def suits(cls, dataset: str, fields: Mapping[str, Any]) -> float:
        return sys.maxsize * has_boxes(dataset)

    @classmethod
    def inspect(cls, config: ConfigDict) -> Inspection:
        """It counts each class's objects, and not its images."""
        data: Any = cls(config).open_data().trained_on(config.train_split)
        found = inspecting.inspect(data, cls.input_format(), cls.draw_label, _SAMPLE_SIDE)
        counts = {k: np.bincount(x.every_label()).tolist() for k, x in data.splits.items()}
        named = {
            k: {a: b for a, b in zip(data.classes, x, strict=False) if b} for k, x in counts.items()
        }
        splits = {name: {**x, "classes": named[name]} for name, x in found.splits.items()}
        return dataclasses.replace(found, splits=splits)

    @staticmethod
    def draw_label(picture: Image.Image, label: Any, data: Any) -> Image.Image:
        return with_labels(picture, label, data.classes)

    def row_on(self, canvas: canvases.Size, example: Any, rng: np.random.Generator) -> Batch:
        sizes = canvas, self._slots, self.model.mask_side
        row = self.augment(example, self.preprocessing, *sizes, rng)
        return row | {"seed": rng.integers(2**32, dtype=np.uint32)}

    @functools.cached_property
    def _canvases(self) -> dict[canvases.Size, np.ndarray]:
        resolution = self.preprocessing.resolution
        sizes: Any = (
            [each.size for each in self.train.objects] if self.data else [sorted(resolution)]
        )
        return canvases.training_canvases(sizes, resolution)

    @functools.cached_property
    def _slots(self) -> int:
        room = (getattr(self.model, option) for option in self.model.capacities)
        return max(self.train.most_objects, 1) if self.data else min(_PLANNED_SLOTS, *room)

    def _choose_masks(self, name: str, usual: Mapping[str, Any]) -> None:
        config, lacking = self.config, self.train.without_masks() if self.data else []
        is_usual = usual.get("masks") or (self.has_new_head and find_model(name).kind.usually_masks)
        set_unset(config, masks=config.model.get("masks", bool(is_usual) and not lacking))
        if config.masks and "masks" not in usual:
            raise UserError(
                f"{name} gives no masks. Take --config.model.name=detr or {_WITH_MASKS}."
            )
        if config.masks and lacking:
            raise UserError(
                f"Some objects of {len(lacking):,} images have no mask, as in {lacking[0]}. Add "
                "their outlines, or train on the boxes alone with --config.masks=false."
            )
        if "masks" in usual:
            self.default_options(masks=config.masks)

    def _make_room(self, options: Sequence[str], usual: Mapping[str, Any]) -> None:
        parts = (self.train, self.held_out) if self.data else ()
        most = max((each.most_objects for each in parts), default=0)
        for option in options:
            if option not in self.config.model and usual[option] < most:
                self.default_options(**{option: (room := most * 5 // 4)})
                log.info(f"An image has {most:,} objects, so model.{option} is {room:,}.")

    def _check_room(self) -> None:
        for option in self.model.capacities if self.data else ():
            if (room := getattr(self.model, option)) < (most := self.train.most_objects):
                raise UserError(
                    f"A training image has {most:,} objects, and model.{option} leaves room for "
                    f"{room:,}. Raise that, or leave it unset."
                )


def _is_detector(head: str) -> bool:
    with contextlib.suppress(UserError):  # A head of the user's own may not be imported.
        return find_model(head).kind.gives == Detector.gives
    return False
