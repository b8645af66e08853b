"""VQ-GAN, as a task and as a loaded model."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from vit_jax.core.errors import UserError
from vit_jax.core.trees import Variables, named_leaves, replace_leaves
from vit_jax.data.dataset import Examples
from vit_jax.data.image.decoding import as_picture
from vit_jax.data.loader import Batch
from vit_jax.io.files import PathLike
from vit_jax.runtime.compiling import jit_forward
from vit_jax.tasks.common.adversarial import AdversarialTask, Made, Terms, mean_error
from vit_jax.tasks.common.likeness import psnr
from vit_jax.tasks.common.pictures import as_sheet
from vit_jax.tasks.common.predictor import Result
from vit_jax.tasks.generation.base import GenerationTask
from vit_jax.tasks.generation.predictor import SHOWN, Painter
from vit_jax.training.evaluation import Collector, counts
from vit_jax.training.task import register_task
from vit_jax.weights.description import Description

_LAST_KERNEL = "params/decoder/last/kernel"


class Tokenizer(Painter):
    """Call it on preprocessed images [N, H, W, C] for their reconstructions."""

    reads = ("reconstructions",)
    metrics = ("psnr",)

    def encode(self, images: Any) -> Array:
        """Preprocessed images [N, H, W, C] -> codes [N, h, w]."""
        self._check(images)
        return self._compiled["encode"](self.variables, images)

    def decode(self, codes: Any) -> np.ndarray:
        """Codes [N, h, w] -> uint8 [N, H, W, C]."""
        return np.asarray(self.as_pixels(self._compiled["decode"](self.variables, codes)))

    def generate(self, count: int = 16, **_: Any) -> np.ndarray:
        raise UserError(
            "A VQ-GAN only rebuilds images. For new ones, train --config=generate:prior with "
            "it as init."
        )

    def predictions(self, inputs: Any, *, out: PathLike | None = None) -> Iterator[Result]:
        """For each: `file` and its rows of `codes`. The folder `out` gets their `picture`."""

        def answer(item: Any) -> Result:
            return {"codes": self.encode(self.preprocess(item)[None])[0].tolist()}

        return self.one_by_one(inputs, out, "_rebuilt.png", answer)

    def picture(self, item: Any, result: Result) -> Any:
        return as_picture(self.decode(np.array([result["codes"]]))[0])

    def lines(self, result: Result) -> Iterable[str]:
        return [
            self.title(result),
            *("  " + " ".join(f"{x:5}" for x in row) for row in result["codes"]),
        ]

    def evaluator(self, examples: Examples, batch: int | None) -> Callable[..., Result]:
        def measure(variables: Variables, batch: Batch) -> Any:
            passed = self._pass(variables, batch)
            errors = jnp.square(jnp.float32(passed["pixels"]) - batch["input"]).mean((1, 2, 3))
            return {"codes": passed["codes"], "errors": errors}

        collector = Collector(
            examples.unlabelled(), self._row, measure, batch=self.usual_batch(batch)
        )

        def evaluate(variables: Variables, mesh: Mesh) -> Result:
            rows = collector.rows(variables, mesh)
            used = len(np.unique(rows["codes"])) / self.model.codes
            return {"psnr": float(psnr(rows["errors"]).mean()), "codes_used": used} | counts(
                len(rows["index"]), len(examples)
            )

        return evaluate

    def imitations(self, real: np.ndarray, targets: Sequence[Any]) -> np.ndarray:
        collector = Collector(
            real, lambda x: {"input": x}, self._pass, batch=self.usual_batch(None)
        )
        return self.score(collector.rows)["pixels"]

    def painter(self, examples: Examples) -> Callable[[Variables, Mesh], Result]:
        def measure(variables: Variables, batch: Batch) -> Any:
            return {
                "pairs": jnp.concatenate(
                    [batch["input"], self._pass(variables, batch)["pixels"]], 1
                )
            }

        few = examples.unlabelled().sample(min(SHOWN // 2, len(examples)))
        collector = Collector(few, self._row, measure, batch=SHOWN // 2)
        return lambda variables, mesh: {
            "samples": as_sheet(collector.rows(variables, mesh)["pairs"])
        }

    def _row(self, example: tuple[Any, Any]) -> Batch:
        return {"input": self.preprocess.view(example[0])}

    def _pass(self, variables: Variables, batch: Batch) -> dict[str, Array]:
        passed: Any = self.model.apply(
            variables, self.preprocess.normalize(batch["input"]), method="reconstruct"
        )
        return {"pixels": self.as_pixels(passed.images), "codes": passed.codes}

    def _facts(self) -> list[str]:
        return [*super()._facts()[:1], f"{self.model.codes:,} codes"]

    @functools.cached_property
    def _compiled(self) -> dict[str, Any]:
        return {
            x: jit_forward(functools.partial(self.model.apply, method=x))
            for x in ("encode", "decode")
        }


@register_task("vqgan")
class Tokenizing(GenerationTask, AdversarialTask):
    class Config(
        AdversarialTask.Config, GenerationTask.Config, without=("num_classes", "columns.label")
    ):
        best_metric: str | None = None

    Predictor = Tokenizer
    recipe = "generate:vqgan"
    family, cpu_size, cpu_macs, rates = "vqgan", (32, 32), 1.5e12, (2e-3, 1e-4)

    def new_description(self, **fields: Any) -> Description:
        self.whole_batch = self.config.adversarial > 0  # For `balance`.
        if not (self._is_named or self.config.init):
            self.default_options(spherical=True, **({} if self.is_small else {"code_width": 32}))
        return super().new_description(**fields)

    def make(self, variables: Variables, batch: Batch, key: Array) -> Made:
        real = self.preprocessing.normalize(batch["input"])
        passed, collections = self.apply(variables, real, key=key, method="reconstruct")
        return Made(
            real, passed.images, {"code_loss": passed.code_loss}, collections, passed.hidden
        )

    def likeness(self, variables: Variables, real: Array, fake: Array) -> Terms:
        return super().likeness(variables, real, fake) | {"pixel_loss": mean_error(real, fake)}

    def balance(self, variables: Variables, made: Made, key: Array) -> Array:
        """With it, the critic pulls at the decoder's last kernel as hard as the other losses."""
        variables, real, hidden = jax.lax.stop_gradient((variables, made.real, made.more))

        def paint(kernel: Array) -> Any:
            return self.model.apply(
                replace_leaves(variables, {_LAST_KERNEL: kernel}), hidden, method="paint"
            )

        fake, to_kernel = jax.vjp(paint, named_leaves(variables)[_LAST_KERNEL])

        def pull(loss: Callable[[Array], Any]) -> Array:
            return jnp.linalg.norm(
                to_kernel(jax.grad(lambda x: jnp.mean(loss(x)))(fake))[0].ravel()
            )

        rebuilding = pull(lambda x: sum(self.likeness(variables, real, x).values()))
        return jnp.minimum(
            rebuilding / (pull(lambda x: self.verdict(variables, x, key)) + 1e-4), 1e4
        )
