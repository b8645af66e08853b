"""What the loaded models for photos and for videos share: inputs of any size, one at a time."""

import abc
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import jax
import numpy as np
from jax.sharding import Mesh

from vit_jax.core.errors import UserError
from vit_jax.core.trees import Variables
from vit_jax.data.columns import Columns
from vit_jax.data.dataset import Dataset, Examples
from vit_jax.data.image.decoding import as_picture
from vit_jax.data.image.preprocessing import to_pixel_range
from vit_jax.data.sources.layouts import ROLES
from vit_jax.data.unreadable import Faults
from vit_jax.runtime import hosts, meshes
from vit_jax.runtime.compiling import jit_forward
from vit_jax.tasks.common import evaluating
from vit_jax.tasks.common.findings import Findings, name_of
from vit_jax.tasks.common.pictures import as_jpeg
from vit_jax.tasks.common.predictor import Result
from vit_jax.tasks.common.pretrained import Pretrained
from vit_jax.training import stopping
from vit_jax.training.evaluation import counts

# (a job or None, uint8 batches) -> the model's output, from 0 to 255.
Run = Callable[..., np.ndarray]

_MOST_SHOWN = 8


class Restorer(Pretrained, abc.ABC):
    metrics: ClassVar[tuple[str, ...]] = ("psnr", "ssim")

    @abc.abstractmethod
    def read(self, dataset: Any, tfds_data_dir: Any, columns: Columns) -> Dataset: ...

    @abc.abstractmethod
    def forward(self, variables: Variables, job: Any, *inputs: Any) -> Any:
        """The model's output for uint8 inputs."""

    @abc.abstractmethod
    def compare(
        self, run: Run, example: Any, job: str | None
    ) -> tuple[dict[str, float], list[np.ndarray]]:
        """One example's scores; and its damaged, its mended and its good picture."""

    def evaluate(
        self,
        dataset: Any,
        *,
        split: str | None = None,
        batch: int | None = None,
        job: str | None = None,
        tfds_data_dir: Any = None,
        include_seen: bool = False,
        columns: Mapping[str, str] | None = None,
        findings: Findings | None = None,
    ) -> Result:
        """The mean `psnr` and `ssim`, and those of a plain method beside them."""
        data = self.open_data(dataset, tfds_data_dir, columns)
        examples, seen = evaluating.unlabelled_to_score(data, self.description, split, include_seen)
        found = self.score(self.evaluator(examples, batch, job, findings))
        return {name: x for name, x in found.items() if name != "restored"} | {"seen": seen}

    def open_data(self, dataset: Any, tfds_data_dir: Any = None, columns: Any = None) -> Dataset:
        return self.read(
            dataset, tfds_data_dir, Columns.of_model(self.description.columns, columns, ROLES)
        )

    def evaluator(
        self,
        examples: Examples,
        batch: int | None,
        job: str | None = None,
        findings: Findings | None = None,
    ) -> Any:
        self.check_examples(examples, job)

        def evaluate(variables: Variables, mesh: Mesh) -> Result:
            run, faults = (
                self.runner(variables, mesh, batch),
                Faults(len(examples), "It is left out"),
            )
            rows, sheets = list[dict[str, float]](), list[np.ndarray]()
            for index in hosts.progress(range(len(examples)), "Evaluating", len(examples)):
                try:
                    scores, pictures = self.compare(run, examples[index], job)
                except UserError as error:
                    faults.note(index, error)
                    continue
                rows.append(scores)
                if len(sheets) < _MOST_SHOWN:
                    sheets.append(np.concatenate([_centre(x) for x in pictures], 1))
                if findings:
                    findings.rows.append(
                        {"file": (name := name_of(examples[index][0], index)), **scores}
                    )
                    if len(rows) <= _MOST_SHOWN:
                        caption = f"Damaged, restored and good: {scores['psnr']:.2f} dB"
                        findings.page.picture(as_jpeg(as_picture(sheets[-1]), 960), caption, name)
                stopping.check()
            if not rows:
                raise UserError(f"None of the {len(examples):,} can be read.")
            means = {name: float(np.mean([x[name] for x in rows])) for name in rows[0]}
            return (
                means
                | counts(len(rows), len(examples))
                | {"restored": np.asarray(as_picture(sheets[0]).convert("RGB"))}
            )

        return evaluate

    def check_examples(self, examples: Examples, job: str | None) -> None:
        if job is not None:
            raise UserError(f"This {self.description.model} has no jobs to choose among.")

    def runner(self, variables: Variables, mesh: Mesh, batch: int | None = None) -> Run:
        """It takes any number of rows. All hosts must call it alike."""
        size = meshes.even_batch(self.usual_batch(batch), mesh)

        def run(job: Any, *inputs: np.ndarray) -> np.ndarray:
            parts = []
            for start in range(0, count := len(inputs[0]), size):
                rows = [x[np.arange(start, start + size) % count] for x in inputs]
                with jax.set_mesh(mesh):
                    parts.append(
                        self._compiled(job)(
                            variables, *meshes.place(rows, meshes.batch_sharding(mesh))
                        )
                    )
            return to_pixel_range(np.concatenate(jax.device_get(parts))[:count], self.preprocess)

        return run

    @functools.cached_property
    def run(self) -> Run:
        """The `runner` on these weights."""
        return self.score(self.runner)

    def lines(self, result: Result) -> Iterable[str]:
        return [self.title(result)]

    def features(self, variables: Variables, inputs: Any) -> jax.Array:
        raise UserError(f"This {self.description.model} has no backbone, so it cannot embed.")

    def _facts(self) -> list[str]:
        return []

    @functools.cached_property
    def _compiled(self) -> Callable[[Any], Any]:
        def on_all_hosts(job: Any, variables: Variables, *inputs: Any) -> Any:
            return jax.lax.with_sharding_constraint(self.forward(variables, job, *inputs), jax.P())

        return functools.cache(lambda job: jit_forward(functools.partial(on_all_hosts, job)))


def _centre(pixels: np.ndarray, side: int = 320) -> np.ndarray:
    top, left = (max(x - side, 0) // 2 for x in pixels.shape[:2])
    return pixels[top : top + side, left : left + side]
