"""A loaded pose model."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from vit_jax.core.errors import UserError
from vit_jax.core.trees import Variables
from vit_jax.data.columns import Columns
from vit_jax.data.dataset import Dataset
from vit_jax.data.loader import Batch
from vit_jax.data.media import IMAGES
from vit_jax.data.memory import Memory
from vit_jax.data.pose import views
from vit_jax.data.pose.geometry import aligned
from vit_jax.data.pose.inputs import MetricCloud
from vit_jax.data.pose.meshes import Mesh as Surface
from vit_jax.data.pose.reading import IN_SPACE, open_poses
from vit_jax.io.files import PathLike, any_path
from vit_jax.models.heads.pose.base import REFERENCE
from vit_jax.runtime import hosts
from vit_jax.tasks.common import evaluating, outputs
from vit_jax.tasks.common.findings import Findings, name_of
from vit_jax.tasks.common.pictures import as_jpeg
from vit_jax.tasks.common.predictor import Result
from vit_jax.tasks.common.pretrained import Pretrained
from vit_jax.tasks.pose import drawing
from vit_jax.training.evaluation import Collector, counts

FACES = "faces"  # Among a description's extras: those of the mesh.

_ERRORS = dict(joints="mpjpe", vertices="mpvpe", corners="corner_error")
_MOST_SHOWN = 8


class PosePredictor(Pretrained):
    """Call it on a batch of what `preprocess` gives for `joints` [N, J, 3] in metres, and more."""

    reads = ("poses",)

    def predictions(self, inputs: Any, *, out: PathLike | None = None) -> Iterator[Result]:
        """For each: `file`, `joints` [J, 3] in metres from the first, and `vertices` or `corners`.

        A photo also gives the joints' `pixels`, and a cloud the `root`, its first joint's place.
        With `out`, that folder gets a `picture` of each, and its `mesh` if there is one.
        """
        faces, items = self.description.extras.get(FACES), self.items_of(inputs)
        names = outputs.names_of(items)
        if out is not None and faces is not None:
            outputs.targets_for(names, out, "_pose.obj")  # Refuses to overwrite one.
        for result in self.one_by_one(items, out, "_pose.png", self._pose):
            if out is not None and faces is not None:
                file = result["mesh"] = result["picture"].removesuffix(".png") + ".obj"
                outputs.save_bytes(Surface(result["vertices"], faces).to_obj(), any_path(file))
            yield result

    def lines(self, result: Result) -> Iterable[str]:
        yield self.title(result)
        for number, joint in enumerate(1000 * np.array(result["joints"])):
            yield "  {:3}  {:7.1f} {:7.1f} {:7.1f} mm".format(number, *joint)

    def picture(self, item: Any, result: Result) -> Any:
        return drawing.in_space(
            result, self.preprocess.decode(item) if "pixels" in result else None
        )

    def evaluate(
        self,
        dataset: PathLike,
        *,
        split: str | None = None,
        batch: int | None = None,
        tfds_data_dir: PathLike | None = None,
        include_seen: bool = False,
        columns: Mapping[str, str] | None = None,
        findings: Findings | None = None,
    ) -> Result:
        """In millimetres: `mpjpe`, the joints' mean distance once the first ones are joined.

        `pa_mpjpe` is the same after the best shift, scale and rotation, and `mean_pose_mpjpe` is
        what the training data's mean pose gets. Vertices give `mpvpe`, and corners `corner_error`.
        """
        data = self.open_data(dataset, None, columns)
        examples, seen = evaluating.to_score(self.description, data, split, include_seen)
        return self.score(self.evaluator(examples, batch, findings)) | {"seen": seen}

    def open_data(
        self, dataset: PathLike, tfds_data_dir: Any = None, columns: Any = None
    ) -> Dataset:
        data = open_poses(dataset, Columns(columns or {}), self.preprocess.media)
        return data.knowing(self.description.memory or Memory(is_partial=True))

    def evaluator(self, examples: Any, batch: int | None, findings: Findings | None = None) -> Any:
        for name in IN_SPACE:
            if (own := getattr(self.model, name, 0)) and examples.count(name) not in (0, own):
                raise UserError(
                    f"The model gives {own} {name}, and the data has {examples.count(name)}."
                )

        def row(example: tuple[Any, Any]) -> Batch:
            return views.BY_KIND[self.preprocess.kind](*example, self.preprocess)

        def measure(variables: Variables, batch: Batch) -> Any:
            given: Any = self.model.apply(variables, self.preprocess.normalize(batch["input"]))
            found = _rooted(given)
            wanted = {name: x for name, x in _rooted(batch).items() if name in found}
            return found | {f"true_{name}": x for name, x in wanted.items()}

        collector = Collector(examples, row, measure, batch=self.usual_batch(batch))

        def evaluate(variables: Variables, mesh: Mesh) -> Result:
            rows = collector.rows(variables, mesh)
            errors = _errors(rows, hosts.whole(variables[REFERENCE]["joints"]))
            if findings:
                self._report(findings, [examples[n][0] for n in rows["index"]], errors["mpjpe"])
            means = {name: float(x.mean()) for name, x in errors.items()}
            return means | counts(len(rows["index"]), len(examples))

        return evaluate

    def summary(self, result: Result) -> Iterable[str]:
        errors = (f"{k:<16}{x:7.1f} mm" for k, x in result.items() if isinstance(x, float))
        return [*errors, f"{result['count']} poses"]

    def features(self, variables: Variables, inputs: Any) -> jax.Array:
        if self.preprocess.media != IMAGES:
            raise UserError(f"A {self.description.model} has no backbone, so it cannot embed.")
        return super().features(variables, inputs)

    def _facts(self) -> list[str]:
        return [*super()._facts()[:1], f"{self.model.joints} joints"]

    def _pose(self, item: Any) -> Result:
        view = self.preprocess
        found = jax.device_get(self(view(item)[None]))
        result = {name: x[0].tolist() for name, x in _rooted(found).items()}
        if "pixels" in found:
            result["pixels"] = ((found["pixels"][0] + 1) / 2 * view.decode(item).size).tolist()
        if isinstance(view, MetricCloud):
            result["root"] = (view.read(item).mean(0) + found["joints"][0, 0]).tolist()
        return result

    def _report(self, findings: Findings, items: list[Any], errors: np.ndarray) -> None:
        names = [name_of(item, place) for place, item in enumerate(items)]
        findings.rows += (
            dict(file=x, mpjpe=y) for x, y in zip(names, errors.tolist(), strict=True)
        )
        findings.page.heading("The worst poses")
        for n in np.argsort(-errors)[:_MOST_SHOWN].tolist():
            picture = self.picture(items[n], self._pose(items[n]))
            findings.page.picture(as_jpeg(picture, 640), f"{errors[n]:.1f} mm", names[n])


def _rooted(pose: Mapping[str, Any]) -> dict[str, Any]:
    """A mesh is seen from its own first joint."""
    roots = dict.fromkeys(IN_SPACE, pose["joints"]) | {
        "vertices": pose.get("mesh_joints", pose["joints"])
    }
    return {name: pose[name] - roots[name][:, :1] for name in IN_SPACE if name in pose}


def _errors(rows: Mapping[str, np.ndarray], mean_pose: np.ndarray) -> dict[str, np.ndarray]:
    """[N] each, in millimetres."""
    pairs = {_ERRORS[x]: (rows[x], rows[f"true_{x}"]) for x in IN_SPACE if f"true_{x}" in rows}
    pairs |= {f"pa_{k}": (aligned(*x), x[1]) for k, x in pairs.items() if k.startswith("mp")}
    pairs["mean_pose_mpjpe"] = mean_pose, rows["true_joints"]
    return {k: 1000 * np.linalg.norm(x - y, axis=-1).mean(1) for k, (x, y) in pairs.items()}
