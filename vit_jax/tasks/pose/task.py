"""Poses from photos, from point clouds and from keypoints, as tasks for the shared trainer."""

import contextlib
import sys
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from PIL import Image

from vit_jax.core.errors import UserError
from vit_jax.core.fields import Count, Fields
from vit_jax.core.log import log
from vit_jax.core.trees import Variables
from vit_jax.data.columns import Columns
from vit_jax.data.dataset import Dataset, Examples
from vit_jax.data.loader import Batch
from vit_jax.data.pose import meshes, views
from vit_jax.data.pose.inputs import Keypoints, MetricCloud
from vit_jax.data.pose.reading import IN_SPACE, has_poses, open_poses
from vit_jax.io.files import any_path
from vit_jax.models.heads.pose.base import REFERENCE
from vit_jax.tasks.common import inspecting
from vit_jax.tasks.common.budget import derive_small_batches
from vit_jax.tasks.common.heads import HeadTask
from vit_jax.tasks.common.terms import as_loss
from vit_jax.tasks.pose.drawing import on_photo
from vit_jax.tasks.pose.predictor import FACES, PosePredictor
from vit_jax.training.config import set_unset
from vit_jax.training.task import Loss, register_task
from vit_jax.weights.description import Description

_CPU_MACS_PER_CORE = 5e12  # Of the forward passes. A constant, so that a command gives one run.
_MOST_CPU_EPOCHS, _MEASURED = 400, 1000
_UNUSED = ("num_classes", "reset_head", "keep_head", "tfds_data_dir", "columns")
_OF_PHOTOS = (
    "resolution",
    "preprocess",
    "init_grid",
    "small_head",
    "augment.scale",
    "augment.shift",
    "augment.color_jitter",
)


class PoseTask(HeadTask):
    """Its batches hold `input`, `joints`, and what else the data and the model have."""

    class Config(HeadTask.Config, without=_UNUSED):
        best_metric: str | None = "-mpjpe"
        augment: Fields = views.PoseAugmentation()

    Predictor = PosePredictor
    unit = "poses"
    parts: tuple[str, ...] = ("joints",)  # Those that the data decides the number of.
    train: Any

    def open_data(self) -> Dataset:
        return open_poses(self.given_dataset(), Columns(), self.input_format.media)

    def new_description(self, **fields: Any) -> Description:
        counts = {name: self.train.count(name) for name in self.parts if self.data}
        self.default_options(**counts)
        if wrong := [name for name, count in counts.items() if self.config.model[name] != count]:
            raise UserError(
                f"The data has {counts[wrong[0]]} {wrong[0]}. Leave model.{wrong[0]} unset."
            )
        return super().new_description(**fields)

    def derive(self) -> None:
        def on_cpu(cores: int) -> int:
            return min(int(cores * _CPU_MACS_PER_CORE / self.count_macs()), _MOST_CPU_EPOCHS * size)

        config, size = self.config, self.config.train_size
        derive_small_batches(config, self.unit, max(100 * size, 100_000), on_cpu, scale=4)
        set_unset(config, freeze_batch_norm=False, head_lr_scale=1.0)
        set_unset(config, base_lr=self.model.usual_rate * (10 if config.get("small_head") else 1))
        if self.data and not self.saved and f"{REFERENCE}/unit" not in self.first_arrays:
            found = self.reference().items()
            self.first_arrays |= {f"{REFERENCE}/{k}": np.array(x, np.float32) for k, x in found}
        super().derive()

    def reference(self) -> dict[str, Any]:
        """What the model keeps of the training data."""
        some, rows = self.train.sample(_MEASURED), []
        for index in range(len(some)):
            with contextlib.suppress(UserError):  # The loader reports it.
                rows.append(
                    views.BY_KIND[self.preprocessing.kind](*some[index], self.preprocessing)
                )
        if not rows:
            self.as_row(some[0], np.random.default_rng(0))
        kept = [name for name in IN_SPACE if getattr(self.model, name, 0)]
        means = {name: np.mean([x[name] - x["joints"][0] for x in rows], 0) for name in kept}
        joints = self.train.stacked("joints")
        return means | {
            "unit": np.sqrt(np.square(joints - joints.mean(1, keepdims=True)).sum(-1).mean())
        }

    def as_row(self, example: tuple[Any, Any], rng: np.random.Generator) -> Batch:
        row = views.BY_KIND[self.preprocessing.kind](
            *example, self.preprocessing, self.augment, rng
        )
        unused = {*IN_SPACE} - {name for name in IN_SPACE if getattr(self.model, name, None)}
        return {name: x for name, x in row.items() if name not in unused}

    def largest_batch(self) -> Batch:
        counts = {name: getattr(self.model, name, 0) for name in IN_SPACE}
        row = {name: np.zeros((1, count, 3), np.float32) for name, count in counts.items() if count}
        return row | {"input": self.preprocessing.blank()[None]}

    def loss(self, variables: Variables, batch: Batch, key: jax.Array) -> Loss:
        inputs = self.preprocessing.normalize(batch["input"])
        return as_loss(*self.apply(variables, inputs, batch, key=key, method="losses"))


@register_task("pose")
class PoseFromPhotos(PoseTask):
    class Config(PoseTask.Config, without=("augment.tilt",)):
        template: str | None = None  # An `.obj` mesh with the data's vertices. None: joints alone.

    recipe = "pose"
    head = "metro"

    def new_description(self, **fields: Any) -> Description:
        config, self._template = self.config, None
        has_mesh = not self.has_new_head and self.earlier.options.get("vertices")
        if has_mesh:
            fields["extras"] = self.earlier.extras
        elif config.template and not self.saved:
            self._template = meshes.Mesh.read(any_path(config.template))
            fields["extras"] = {FACES: self._template.faces}
        wanted = has_mesh or (len(self._template.vertices) if self._template else 0)
        if self.data and wanted and wanted != self.train.count("vertices"):
            raise UserError(
                f"The mesh has {wanted:,} vertices, and the _verts.json of {self.data.name} has "
                f"{self.train.count('vertices'):,} for each pose."
            )
        if self.data and not wanted and self.train.count("vertices"):
            log.info(
                "The run learns the joints alone. For the mesh, add --config.template=FILE.obj."
            )
        has_pixels = not self.data or self.train.count("pixels") > 0
        self.default_options(vertices=wanted, camera=has_pixels)
        if config.model.camera and not has_pixels:
            raise UserError("model.camera needs the data's _K.json or _uv.json. Leave it unset.")
        return super().new_description(**fields)

    def reference(self) -> dict[str, Any]:
        found = super().reference()
        template = found["joints"]
        if self._template:
            vertices = self._template.vertices
            found["chosen"] = meshes.spread_out(vertices, self.model.coarse)
            found["regressor"] = meshes.fit_regressor(
                *map(self.train.stacked, ("vertices", "joints"))
            )
            template = np.concatenate([found["regressor"] @ vertices, vertices[found["chosen"]]])
        elif self.model.vertices:
            raise UserError("A mesh needs its template. Add --config.template=FILE.obj.")
        template = template - template.mean(0)
        return found | {"template": template / np.sqrt(np.square(template).mean())}

    def largest_batch(self) -> Batch:
        pixels = {"pixels": np.zeros((1, self.model.joints, 2), np.float32)}
        return super().largest_batch() | (pixels if self.model.camera else {})

    @classmethod
    def suits(cls, dataset: str, fields: Mapping[str, Any]) -> float:
        return sys.maxsize * has_poses(any_path(dataset))

    @staticmethod
    def draw_label(picture: Image.Image, label: Any, data: Any) -> Image.Image:
        return (
            on_photo(picture, label["pixels"][: len(label["joints"])])
            if "pixels" in label
            else picture
        )


class _WithoutPhotos(PoseTask):
    """Its `head` is a whole model."""

    class Config(PoseTask.Config, without=_OF_PHOTOS):
        pass

    def check_given(self) -> None:
        if not (self.config.model.name or self.config.init):
            self.config.model.name = self.head
        super().check_given()

    def choose_model(self) -> str:
        return self.config.model.name or self.earlier.model

    def is_sized(self) -> bool:
        return True

    def resolve_input(self, train: Examples | None) -> None:
        pass


@register_task("pose_from_points")
class PoseFromPoints(_WithoutPhotos):
    class Config(_WithoutPhotos.Config):
        points: Count = 256  # The points of a cloud that the model sees.

    recipe = "pose:points"
    head, input_format = "hand_transformer", MetricCloud

    def make_preprocessing(self) -> MetricCloud:
        return MetricCloud(self.config.points)


@register_task("pose_from_keypoints")
class PoseFromKeypoints(_WithoutPhotos):
    recipe = "pose:keypoints"
    head, input_format, parts = "hot_net", Keypoints, ("joints", "corners")

    def make_preprocessing(self) -> Keypoints:
        options = self.config.model
        planned = options.get("joints", Keypoints.count) + options.get("corners", 0)
        return Keypoints(sum(map(self.train.count, self.parts)) if self.data else planned)

    @classmethod
    def inspect(cls, config: Any) -> Any:
        data: Any = cls(config).open_data().trained_on(config.train_split)
        count = next(iter(data.splits.values())).count("pixels")
        return inspecting.inspect(data, Keypoints(count), cls.draw_label)
