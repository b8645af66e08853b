"""The loaded models that make images."""

import abc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from pydantic import Field

from vit_jax.core.errors import UserError, check_choice
from vit_jax.core.fields import Count, Number, Whole, checked
from vit_jax.core.trees import Variables
from vit_jax.data.columns import Columns
from vit_jax.data.dataset import Dataset, Examples
from vit_jax.data.image.preprocessing import to_pixel_range
from vit_jax.data.loader import Batch
from vit_jax.data.sources.layouts import ROLES, open_dataset
from vit_jax.io.files import PathLike
from vit_jax.tasks.common import evaluating
from vit_jax.tasks.common.pictures import as_sheet
from vit_jax.tasks.common.predictor import Program, Result, load_predictor
from vit_jax.tasks.common.pretrained import Pretrained
from vit_jax.tasks.generation.frechet import frechet_distance
from vit_jax.training.evaluation import Collector
from vit_jax.weights import stablehlo

SHOWN = 32  # In TensorBoard.
_MOST_COMPARED = 10_000


class Painter(Pretrained, abc.ABC):
    """A model whose images can be compared with real ones."""

    @abc.abstractmethod
    def imitations(self, real: np.ndarray, targets: Sequence[Any]) -> np.ndarray:
        """An image for each of `real` [N, H, W, C], whose labels or captions are `targets`."""

    @abc.abstractmethod
    def painter(self, examples: Examples) -> Callable[[Variables, Mesh], Result]:
        """An evaluator that gives a sheet of its images."""

    def evaluate(
        self,
        dataset: PathLike,
        *,
        split: str | None = None,
        batch: int | None = None,
        features: Any = None,
        tfds_data_dir: PathLike | None = None,
        include_seen: bool = False,
        columns: Mapping[str, str] | None = None,
    ) -> Result:
        """With the model `features`, also the `frechet_distance` to up to 10,000 of the images."""
        judge = None if features is None else load_predictor(features)
        examples, seen = self.to_score(
            self.open_data(dataset, tfds_data_dir, columns), split, include_seen
        )
        result = self.score(self.evaluator(examples, batch))
        if judge:
            few = examples.sample(min(len(examples), _MOST_COMPARED))
            real, targets = zip(
                *((self.preprocess.view(x), y) for x, y in map(few.__getitem__, range(len(few)))),
                strict=True,
            )
            both = np.stack(real), self.imitations(np.stack(real), targets)
            result["frechet_distance"] = frechet_distance(*map(judge.embed, both))
        return result | {"seen": seen}

    def to_score(
        self, data: Dataset, split: str | None, include_seen: bool
    ) -> tuple[Examples, int | None]:
        return evaluating.unlabelled_to_score(data, self.description, split, include_seen)

    def open_data(
        self, dataset: PathLike, tfds_data_dir: Any = None, columns: Any = None
    ) -> Dataset:
        chosen = Columns.of_model(self.description.columns, columns, ROLES)
        return open_dataset(dataset, tfds_data_dir, columns=chosen.aiming_at(None))

    def features(self, variables: Variables, inputs: Any) -> Array:
        raise UserError(f"This {self.description.model} makes images, and cannot embed them.")

    def as_pixels(self, images: Array) -> Array:
        """As `preprocess.denormalize`, under jit."""
        return to_pixel_range(images, self.preprocess).round().clip(0, 255).astype(jnp.uint8)


class Generator(Painter):
    """
    Attributes:
      output: what `predict` and `evaluate` call the model's number for an image.
    """

    reads: ClassVar[tuple[str, ...]] = ("scores of images",)
    output = "critic_score"

    def generate(self, count: int = 16, *, seed: int = 0) -> np.ndarray:
        """New images, as uint8 [count, H, W, C]. A larger `count` only adds to them."""
        return self.drawn(self.conditions([None] * checked("count", count, Count)), seed)

    def conditions(self, targets: Sequence[Any]) -> np.ndarray:
        """The model's input for labels or captions, where None stands for any image."""
        return np.array(self.model.no_condition(len(targets)))

    def drawn(self, conditions: np.ndarray, seed: int, **how: Any) -> np.ndarray:
        checked("seed", seed, Annotated[Whole, Field(lt=2**32)])
        return self.score(self._drawing(conditions, seed, **how))

    def draw(self, variables: Variables, seeds: Array, conditions: Array, **how: Any) -> Array:
        """uint8 [N, H, W, C], for `seeds` [N, 2]."""
        keys = jax.vmap(lambda x: jax.random.fold_in(jax.random.key(x[0]), x[1]))(seeds)
        return self.as_pixels(
            self.model.draw(variables, keys, conditions, self.preprocess.shape, **how)
        )

    def predictions(self, inputs: Any) -> Iterator[Result]:
        for file, output in self.outputs(inputs):
            yield {"file": file, self.output: float(output)}

    def lines(self, result: Result) -> Iterable[str]:
        return [f"{self.title(result)}  {self.output} {result[self.output]:.3f}"]

    def evaluator(self, examples: Examples, batch: int | None) -> Callable[..., Result]:
        return super().evaluator(examples.unlabelled(), batch)

    def measure(self, variables: Variables, batch: Batch) -> Mapping[str, Any]:
        return {self.output: self.model.apply(variables, self.preprocess.normalize(batch["input"]))}

    def imitations(self, real: np.ndarray, targets: Sequence[Any]) -> np.ndarray:
        return self.generate(len(real))

    def painter(self, examples: Examples) -> Callable[[Variables, Mesh], Result]:
        drawing = self._drawing(self.conditions(self.shown(examples)), 0)
        return lambda variables, mesh: {"samples": as_sheet(drawing(variables, mesh))}

    def shown(self, examples: Examples) -> list[Any]:
        """What to ask for in TensorBoard."""
        return [n % len(self.labels) if self.labels else None for n in range(SHOWN)]

    def program(self) -> Program:
        batch, condition = stablehlo.any_batch(), self.conditions([None])
        shapes = ((batch, 2), np.uint32), ((batch, *condition.shape[1:]), np.int32)
        return Program(self.draw, tuple(jax.ShapeDtypeStruct(*x) for x in shapes))

    def _drawing(
        self, conditions: np.ndarray, seed: int, **how: Any
    ) -> Callable[[Variables, Mesh], np.ndarray]:
        def row(number: int) -> Batch:
            return {"seeds": np.uint32([seed, number]), "conditions": np.int32(conditions[number])}

        def measure(variables: Variables, batch: Batch) -> Any:
            return {"pixels": self.draw(variables, batch["seeds"], batch["conditions"], **how)}

        collector = Collector(
            range(len(conditions)), row, measure, batch=SHOWN * jax.device_count()
        )
        return lambda variables, mesh: collector.rows(variables, mesh)["pixels"]


class PixelGenerator(Generator):
    reads: ClassVar[tuple[str, ...]] = ("bits of pixels",)
    output = "bits_per_dim"

    def generate(
        self,
        count: int = 16,
        *,
        seed: int = 0,
        label: Any = None,
        temperature: float = 1.0,
        top_k: int | None = None,
    ) -> np.ndarray:
        """New images, as uint8 [count, H, W, C]. A larger `count` only adds to them."""
        targets = [self.index_of(label)] * checked("count", count, Count)
        return self.drawn(self.conditions(targets), seed, **sampling(temperature, top_k))

    def index_of(self, label: Any) -> int | None:
        if label is None:
            return None
        if not self.labels:
            raise UserError("This model was trained without classes, so it takes no label.")
        check_choice("label", str(label), self.labels)
        return self.labels.index(str(label))

    def conditions(self, targets: Sequence[Any]) -> np.ndarray:
        none = len(self.labels)
        return np.array([x if none and x is not None else none for x in targets], np.int32)


class CodeGenerator(PixelGenerator):
    reads = ("bits of codes",)
    output = "bits_per_code"


def sampling(temperature: float, top_k: int | None) -> dict[str, Any]:
    top_k = 0 if top_k is None else checked("top_k", top_k, Count)
    return dict(
        temperature=checked("temperature", temperature, Annotated[Number, Field(gt=0)]), top_k=top_k
    )
