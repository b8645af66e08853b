"""Training on photos with captions, against the other pairs of the whole batch."""

import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from ml_collections import ConfigDict

from vit_jax.core.errors import UserError
from vit_jax.core.fields import Count, Fields, one_of
from vit_jax.core.log import log
from vit_jax.core.trees import Variables
from vit_jax.data.captions.reading import CaptionColumns, open_captions
from vit_jax.data.columns import Columns
from vit_jax.data.dataset import Dataset
from vit_jax.data.loader import Batch
from vit_jax.data.text.tokenizer import Tokenizer
from vit_jax.layers.directions import unit
from vit_jax.models.formats.sources import is_at_hand
from vit_jax.runtime import hosts
from vit_jax.tasks.common.contrast import sigmoid_sums, softmax_sums
from vit_jax.tasks.common.pretraining import PretrainingTask, spread_of
from vit_jax.tasks.contrastive import aligning
from vit_jax.tasks.contrastive.predictor import ImageText
from vit_jax.tasks.contrastive.retrieval import Pairs
from vit_jax.tasks.contrastive.text_init import read_tower
from vit_jax.training.config import set_unset
from vit_jax.training.metrics import Mean
from vit_jax.training.task import Loss, Task, register_task
from vit_jax.weights.description import Arrays, Description

_MOST_SCALE = 100  # Of the softmax loss, as in CLIP.
_VOCABULARY_PHOTOS, _ALIGNED_PHOTOS = 500_000, 10_000
_TRAINED_RATE, _TRAINED_EPOCHS, _NEW_EPOCHS = 2e-5, 10, 100


@register_task("image_text")
class Contrastive(PretrainingTask):
    """Its batches hold `input`, and the `ids` of one of that photo's captions."""

    class Config(PretrainingTask.Config, without=("augment.repeats", "tfds_data_dir")):
        best_metric: str | None = "text_to_image_r1"
        columns: Fields = CaptionColumns()  # type: ignore[assignment]
        # `softmax`, as in CLIP, or `sigmoid`, as in SigLIP. None: that of `init`, or `softmax`.
        loss: Annotated[str, one_of(("softmax", "sigmoid"))] | None = None
        text_init: str | None = None  # A trained BERT for the text tower, beside an image `init`.
        # Keep the image tower as it is. None: if `init` is a model of images alone.
        lock_images: bool | None = None
        # The most pieces of a vocabulary that is learned from the captions.
        vocab_size: Count = 32_000

    Predictor = ImageText
    recipe = "contrastive"
    head, whole_batch = "clip", True
    small_options: ClassVar[Mapping[str, Any]] = dict(
        joint_width=96, text_width=96, text_depth=2, text_heads=3, text_mlp_dim=192, text_length=32
    )
    usual_rate = 2e-4

    @classmethod
    def for_plan(cls, config: ConfigDict) -> Task:
        if (text := config.text_init) and not is_at_hand(text):
            raise UserError(f"A plan downloads nothing, and {text} is not on this machine.")
        return cls(config)

    def open_data(self) -> Dataset:
        return open_captions(self.given_dataset(), Columns.of_run(self.config, self.saved))

    def new_description(self, **fields: Any) -> Description:
        config, self._text_arrays = self.config, dict[str, np.ndarray]()
        if config.text_init and self.continues and not self.saved:
            raise UserError(f"{config.init} has a text tower already. Leave text_init unset.")
        if config.loss:
            self.set_options(sigmoid=config.loss == "sigmoid")
        tokenizer = self.earlier.extras["tokenizer"] if self.continues else self._new_tokenizer()
        description = super().new_description(**fields, extras={"tokenizer": tokenizer})
        config.loss = "sigmoid" if description.options["sigmoid"] else "softmax"
        return description

    def _new_tokenizer(self) -> str:
        """Also sets the options that go with it."""
        config = self.config
        if config.text_init:
            tower = read_tower(config.text_init, config.model.get("text_length"))
            self.set_options(**tower.options)
            self._text_arrays = tower.arrays
            log.info(f"The text tower is {config.text_init}, with its tokenizer.")
            return tower.tokenizer.model
        captions = [""]
        if self.data:
            photos: Any = self.train.sample(min(_VOCABULARY_PHOTOS, len(self.train)))
            captions = photos.captions()[0]
        tokenizer = Tokenizer.train(lambda: captions, config.vocab_size)
        size = len(tokenizer) if self.data else config.vocab_size
        self.set_options(text_vocabulary=size, end_id=tokenizer.end, pad_id=0)
        return tokenizer.model

    def derive(self) -> None:
        config = self.config
        self.first_arrays |= self._text_arrays
        del self._text_arrays
        self._net = ImageText(self.model, {}, self.description)
        self._is_trained = bool(config.init and (self.continues or config.text_init))
        if not self.saved:
            set_unset(config, lock_images=bool(config.init) and not self.continues)
            config.frozen = (*(config.frozen or ()), *["backbone"] * config.lock_images)
        if config.lock_images and not config.init:
            raise UserError("lock_images would keep a random image tower. Add --config.init.")
        self.usual_epochs = _TRAINED_EPOCHS if self._is_trained else _NEW_EPOCHS
        set_unset(config, freeze_batch_norm=bool(config.init))
        super().derive()
        if config.batch < 2:
            raise UserError("This loss compares the pairs of a batch, so it needs at least two.")

    def rate(self) -> float:
        return _TRAINED_RATE if self._is_trained else self.usual_rate * 768 / self.model.text_width

    def as_row(self, example: tuple[Any, Any], rng: np.random.Generator) -> Batch:
        photo, captions = example
        ids = self._net.tokenize([captions[rng.integers(len(captions))]])[0]
        return {"input": self.random_view(photo, rng), "ids": ids}

    def warm_start(self) -> Callable[[Variables, Mesh], Arrays] | None:
        has_both = self.config.init and self.config.text_init and self.model.project_images
        return self._align if has_both else None

    def _align(self, variables: Variables, mesh: Mesh) -> Arrays:
        def tower(name: str) -> Callable[[Variables, Any], Any]:
            def run(model: Any, x: Any) -> Any:
                return getattr(model, name)(x)

            return lambda variables, x: self.model.apply(variables, x, method=run)

        examples: Any = self.train.sample(min(_ALIGNED_PHOTOS, len(self.train)))
        log.info(f"Fitting the two projections to {len(examples):,} photos and their captions.")
        towers, batch = (tower("backbone"), tower("text")), self.config.batch_eval
        pairs = Pairs(examples, self.preprocessing, self._net.tokenize, towers, batch)
        photos, texts, owners = pairs(variables, mesh)
        layers = hosts.from_leader(aligning.align(photos[owners], texts, self.model.joint_width))
        return {
            f"params/{side}_projection/{part}": array
            for side, layer in zip(("image", "text"), layers, strict=True)
            for part, array in zip(("kernel", "bias"), layer, strict=True)
        }

    def loss(self, variables: Variables, batch: Batch, key: Array) -> Loss:
        inputs, params = (
            (self.preprocessing.normalize(batch["input"]), batch["ids"]),
            variables["params"],
        )
        vectors, collections = self.apply(variables, *inputs, key=key, method="embed_pairs")
        (photos, texts), count = map(unit, vectors), len(batch["ids"])
        if self.model.sigmoid:
            scale = jnp.exp(params["log_scale"])
            total, right = sigmoid_sums(scale * photos, texts, params["bias"])
        else:
            scale = jnp.exp(jnp.minimum(params["log_scale"], math.log(_MOST_SCALE)))
            total, right = softmax_sums(scale * photos, texts)
            total = (total + softmax_sums(scale * texts, photos)[0]) / 2
        metrics = spread_of(photos) | {"matched": Mean(right, count), "scale": Mean(scale, 1.0)}
        return Loss(total, count, metrics, collections)

    def evaluators(self) -> list[Any]:
        if not len(self.held_out):
            return []
        return [self._net.pairs(self.held_out, self.config.batch_eval).scores]

    @classmethod
    def suits(cls, dataset: str, fields: Mapping[str, Any]) -> float:
        return math.inf if "columns.caption" in fields else 0
