"""The predictor of a model that reads images, or other files."""

import functools
import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import jax
import numpy as np
from PIL import Image

from vit_jax.core.errors import UserError, a_few
from vit_jax.core.trees import Variables, named_leaves
from vit_jax.data.dataset import Dataset, Examples
from vit_jax.data.image.decoding import decode
from vit_jax.data.image.preprocessing import Preprocessing
from vit_jax.data.loader import Batch, evaluation_batches, prefetch
from vit_jax.data.media import IMAGES, VIDEOS, Media
from vit_jax.data.unreadable import Faults, tolerating
from vit_jax.io.files import PathLike, any_path
from vit_jax.models.common.head import Head
from vit_jax.runtime.compiling import jit_forward
from vit_jax.tasks.common import evaluating, losses
from vit_jax.tasks.common.features import features
from vit_jax.tasks.common.outputs import names_of, save_picture, targets_for
from vit_jax.tasks.common.pictures import Results, picture_of
from vit_jax.tasks.common.predictor import Predictor, Result
from vit_jax.training.evaluation import Evaluator
from vit_jax.weights import stablehlo
from vit_jax.weights.description import HEAD

_BATCH = 8


class Pretrained(Predictor):
    """Call it on a batch of what `preprocess` gives, such as images [N, H, W, C], for its output.

    A subclass usually defines `predictions` with the help of `outputs`, and `measure`.

    Attributes:
      media: the files that it takes, if not those of `preprocess`, as for a model of frames.
    """

    media: ClassVar[Media | None] = None

    @property
    def multi_label(self) -> bool:
        """Whether each logit is a yes or no of its own, for a sigmoid and not a softmax."""
        return self.description.multi_label

    @property
    def regression(self) -> bool:
        """Whether each output is a predicted value, to be used as it is."""
        return self.description.regression

    @property
    def preprocess(self) -> Any:
        """A file or an array -> one input of the model, such as float32 [H, W, C]."""
        return self.description.preprocessing

    def __call__(self, images: Any) -> Any:
        """Logits [N, classes]; a segmenter's are [N, H, W, classes]. Without a head, features."""
        self._check(images)
        self.warn_if_untrained()
        return super().__call__(images)

    def feature_maps(self, images: Any) -> list[jax.Array]:
        """[N, h, w, C] each: of every block if all are of one size, and else of every stage."""
        self._check(images)
        if not hasattr(self.model, "feature_maps"):
            raise UserError(f"The model {self.description.model} has no method feature_maps.")
        return self._feature_maps(self.variables, images)

    def predict(self, inputs: Any, **options: Any) -> list[Result]:
        inputs = list(inputs) if isinstance(inputs, Iterator) else inputs

        def show(place: int, result: Result) -> tuple[Any, Iterable[str]]:
            item = result.get("file") or self.items_of(inputs)[place]
            return self.picture(item, result), self.lines(result)

        return Results(super().predict(inputs, **options), show)

    def picture(self, item: Any, result: Result) -> Any:
        """The Pillow image that a notebook shows for a prediction, or None."""
        return picture_of(item, self.preprocess)

    def embeddings(self, inputs: Any) -> Iterator[tuple[str | None, np.ndarray]]:
        return self.outputs(inputs, functools.partial(self._features, self.variables))

    def features(self, variables: Variables, inputs: Any) -> jax.Array:
        """[N, width], for `embed`: what goes into a classifier's last layer.

        For a `Head` it is the mean of the backbone's last feature map.
        """
        if not isinstance(self.model, Head):
            return features(self.model, variables, inputs)
        maps: Any = self.model.apply(variables, inputs, method="feature_maps")
        return maps[-1].astype(np.float32).mean((1, 2))

    def predictions(self, inputs: Any) -> Iterator[Result]:
        for file, output in self.outputs(inputs):
            yield {"file": file, "output": jax.tree.map(np.ndarray.tolist, output)}

    def outputs(self, inputs: Any, compute: Any = None) -> Iterator[tuple[str | None, Any]]:
        """For files, folders, Pillow images or arrays: each one's file, if any, and its output.

        One that cannot be read is left out, and is an error once the others are done.
        `compute` takes the place of the model.
        """
        compute = compute or self
        view, items, failed = self.preprocess, self.items_of(inputs), []
        batch = min(_BATCH, len(items)) if view.media != VIDEOS else 1
        with tolerating(1.0):
            batches = evaluation_batches(
                items, lambda x: {"views": view.every_view(x)}, batch=batch
            )

        def rows(batch: Batch) -> Iterator[Any]:
            count = jax.tree.leaves(batch["views"])[0].shape[1]
            views = (jax.tree.map(lambda x, n=n: x[:, n], batch["views"]) for n in range(count))
            mean = jax.tree.map(
                lambda *x: np.mean(x, 0), *(compute(view.normalize(x)) for x in views)
            )
            for row, is_read in enumerate(batch["mask"]):
                yield is_read, jax.tree.map(lambda x, row=row: x[row, ...], mean)

        with prefetch(batches) as stream:
            every = itertools.chain.from_iterable(map(rows, stream))
            for number, (item, (is_read, output)) in enumerate(zip(items, every, strict=False), 1):
                file = item if isinstance(item, str) else None
                if is_read:
                    yield file, output
                else:
                    failed.append(file or f"input {number}")
        check_all_read(failed, len(items))

    def pictures(self, items: Sequence[Any]) -> Iterator[tuple[str, Any, Image.Image]]:
        """The name, the item and the whole RGB picture of each. It fails as `outputs` does."""
        value_range = self.description.preprocessing.value_range
        return _each_readable(items, lambda item: decode(item, 3, value_range))

    def one_by_one(
        self, inputs: Any, out: PathLike | None, ending: str, answer: Callable[[Any], Result]
    ) -> Iterator[Result]:
        """`file` and the `answer` for each input. It fails as `outputs` does.

        With `out`, that folder gets each one's `picture`, whose name has that `ending`.
        """
        items = self.items_of(inputs)
        targets = None if out is None else targets_for(names_of(items), out, ending)
        for name, item, found in _each_readable(items, answer):
            result = {"file": name if name is item else None, **found}
            if targets:
                save_picture(self.picture(item, result), targets[name][0])
                result["picture"] = str(targets[name][0])
            yield result

    def title(self, result: Result) -> str:
        """The first line of a prediction in words."""
        return f"{result['file'] or ''}" + (
            f" -> {result['picture']}" if "picture" in result else ""
        )

    def items_of(self, inputs: Any) -> list[Any]:
        """With each folder replaced by the files below it that this model can read."""
        media, items = self.media or self.preprocess.media, []
        is_batch = media == IMAGES and getattr(inputs, "ndim", 0) == 4
        given = inputs if is_batch or isinstance(inputs, list | tuple | Iterator) else [inputs]
        for item in given:
            if not isinstance(item, str | os.PathLike):
                items.append(item)
            elif not (path := any_path(item)).is_dir():
                items.append(str(path))
            elif found := media.find(path):
                items += found
            else:
                raise UserError(f"The folder {path} holds no {media.plural}.")
        # One that is missing among others is only another file that cannot be read.
        if all(isinstance(item, str) and not any_path(item).exists() for item in items):
            raise UserError(f"There is no file or folder {a_few(items[:1]) or 'to predict'}.")
        return items

    def evaluate(
        self,
        dataset: PathLike,
        *,
        split: str | None = None,
        batch: int | None = None,
        tfds_data_dir: PathLike | None = None,
        include_seen: bool = False,
        columns: Mapping[str, str] | None = None,
    ) -> Result:
        """The mean of each value of `measure`, with `count` and `seen`. See `vit_jax.evaluate`."""
        data = self.open_data(dataset, tfds_data_dir, columns)
        plural = self.media.plural if self.media else ""
        examples, seen = evaluating.to_score(self.description, data, split, include_seen, plural)
        return self.score(self.evaluator(examples, batch)) | {"seen": seen}

    def open_data(
        self, dataset: PathLike, tfds_data_dir: Any = None, columns: Any = None
    ) -> Dataset:
        return evaluating.open_for(self.description, dataset, tfds_data_dir, columns)

    def evaluator(self, examples: Examples, batch: int | None) -> Callable[..., Result]:
        """For `evaluate`, and for evaluation during training."""

        def transform(example: tuple[Any, Any]) -> Batch:
            label = losses.as_row(example[1], self.description)
            return {"input": self.preprocess.view(example[0]), "label": label}

        return Evaluator(examples, transform, self.measure, batch=self.usual_batch(batch))

    def measure(self, variables: Variables, batch: Batch) -> Mapping[str, Any]:
        """Values [N] to average, from `label` and `input`, which is not yet normalised."""
        return {}

    def validation_split(self, dataset: Any, tfds_data_dir: PathLike | None) -> str:
        data = self.open_data(dataset, tfds_data_dir)
        if (split := data.first_split("val")) == "holdout" and "test" in data.splits:
            raise UserError(
                f"{data.name} has no val split, and choosing by its test split would be tuning on "
                "it. If the sources were trained with eval_split=holdout, add --split=holdout."
            )
        return split

    def usual_batch(self, given: int | None) -> int:
        images = 8 if jax.default_backend() == "cpu" else 64
        usual = jax.device_count() * max(images // getattr(self.preprocess, "frames", 1), 1)
        return usual if given is None else given

    def program(self) -> tuple[Any, ...]:
        batch, blank = stablehlo.any_batch(), self.preprocess.blank()
        inputs = jax.tree.map(lambda x: jax.ShapeDtypeStruct((batch, *x.shape), np.float32), blank)
        return functools.partial(self.model.apply, train=False), (inputs,)

    @functools.cached_property
    def head_is_zero(self) -> bool:
        leaves = named_leaves(self.variables).items()
        kernels = [x for name, x in leaves if name.startswith(HEAD) and name.endswith("/kernel")]
        return bool(kernels) and not any(np.asarray(kernel).any() for kernel in kernels)

    def warn_if_untrained(self) -> None:
        if self.head_is_zero:
            message = "The head is all zeros, so every class gets the same score for every image. "
            warnings.warn(message + "The model needs fine-tuning.", stacklevel=3)

    def _check(self, images: Any) -> None:
        if not (hasattr(images, "shape") or isinstance(images, Mapping)):
            raise UserError(
                f"A model is called on a preprocessed array, not on a {type(images).__name__}. For "
                "files, folders and pictures, use net.predict(inputs) or net.embed(inputs)."
            )
        self.preprocess.check_batch(images, exact=getattr(self.model, "exact_input", False))

    def _facts(self) -> list[str]:
        view = self.preprocess
        is_image = view.kind == Preprocessing.kind
        takes = "{}x{} px".format(*view.shape) if is_image else f"{view.kind} {view.shape}"
        return [takes, f"{len(self.labels)} classes"]

    @functools.cached_property
    def _features(self) -> Callable[[Variables, Any], jax.Array]:
        return jit_forward(self.features)

    @functools.cached_property
    def _feature_maps(self) -> Callable[[Variables, Any], list[jax.Array]]:
        return jit_forward(functools.partial(self.model.apply, method="feature_maps"))


def _each_readable(
    items: Sequence[Any], read: Callable[[Any], Any]
) -> Iterator[tuple[str, Any, Any]]:
    """The name, the item and what `read` gives. Those that fail are an error at the end."""
    with tolerating(1.0):
        faults, failed = Faults(len(items), "It is left out"), []
    for number, (name, item) in enumerate(dict(zip(names_of(items), items, strict=True)).items()):
        try:
            found = read(item)
        except UserError as error:
            faults.note(number, error)
            failed.append(name)
        else:
            yield name, item, found
    check_all_read(failed, len(items))


def check_all_read(failed: Sequence[str], count: int) -> None:
    if failed:
        raise UserError(f"Could not read {len(failed):,} of {count:,}: {a_few(failed)}.")
