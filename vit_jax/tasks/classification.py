"""Image classification, from scratch or from `init`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from vit_jax.data.augment import Augmentation
from vit_jax.data.layouts import open_dataset
from vit_jax.data.loader import Batch, training_batches
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.data.tfds import for_any_directory
from vit_jax.errors import UserError, check_choice, check_number
from vit_jax.files import is_here
from vit_jax.log import log
from vit_jax.models import registry, shapes
from vit_jax.tasks import budget, heads, scoring
from vit_jax.training.config import check_stated, is_stated, require_exact_fields, trainer_config
from vit_jax.training.evaluation import Evaluator
from vit_jax.training.metrics import Mean
from vit_jax.training.task import Loss, Task, register_task
from vit_jax.trees import Variables
from vit_jax.weights.adapt import adapt, inherit_options, log_report
from vit_jax.weights.sources import read_source
from vit_jax.weights.stored import Arrays, Description


def classification_config() -> ConfigDict:
    """The trainer's fields and this task's. Unset ones come from the data or from `init`."""
    config = trainer_config("classification")
    config.dataset = placeholder(str)
    config.tfds_data_dir = placeholder(str)
    config.train_split = placeholder(str)
    config.eval_split = placeholder(str)
    config.best_metric = "accuracy"
    config.num_classes = placeholder(int)

    config.model = ConfigDict(dict(name=placeholder(str)))
    config.init = placeholder(str)
    config.init_grid = placeholder(object)
    config.reset_head = False

    config.resolution = placeholder(object)
    config.preprocess = ConfigDict(
        dict(
            channels=placeholder(int),
            mean=placeholder(tuple),
            std=placeholder(tuple),
            interpolation=placeholder(str),
            crop_fraction=placeholder(float),
        )
    )
    config.augment = ConfigDict(dataclasses.asdict(Augmentation()))
    config.loss = "softmax"
    config.label_smoothing = 0.0
    return config


@register_task("classification")
class Classification(Task):
    unit = "images"

    def __init__(self, config: ConfigDict, saved: Mapping[str, Any] | None = None) -> None:
        super().__init__(config, saved)
        _check_given(config)
        if not config.dataset:
            raise UserError("The config names no data set. Add --config.dataset=FOLDER.")
        self.augment = Augmentation(**config.augment)

        data = open_dataset(config.dataset, config.tfds_data_dir).trained_on(config.train_split)
        if config.eval_split is None:
            config.eval_split = data.first_split("val", "test")
        train, held_out = data.for_training(config.eval_split)
        if not len(held_out):
            log.warning(f"{data.name} is too small to hold any example out, so none is evaluated.")

        # A resumed run has all it needs in its config and checkpoint; `init` may be long gone.
        init = read_source(config.init, config.init_grid) if config.init and not saved else None
        known = init.description if init else None
        if saved:
            head = heads.for_resume(data, Description.from_json(saved))
        else:
            head = heads.choose(data, train, known, reset=config.reset_head)
            check_stated(config, train_size=len(train), num_classes=head.size)
            _resolve_preprocessing(config, known, train.fixed_shape())
            _resolve_model(config, known, new_head=not head.kept)
        config.dataset = for_any_directory(config.dataset)
        self.train, self.held_out = train.relabel(head.index), held_out.relabel(head.index)

        options = self._create_model()
        self.description = Description(
            config.model.name,
            options,
            config.num_classes,
            head.labels,
            self.preprocessing,
            data.fingerprint(),
        )
        self._pretrained: Arrays = {}
        if init:
            target = shapes.abstract_variables(self.model, self.preprocessing.shape)
            self._pretrained, report = adapt(init, target, options, keep_head=head.kept)
            log_report(init.source, config.model.name, report)

    @classmethod
    def for_plan(cls, config: ConfigDict) -> Task:
        _check_given(config)
        local_init = config.init and is_here(config.init)
        if config.init and not local_init:
            if not config.model.name:
                raise UserError(
                    f"A plan downloads nothing, and {config.init} is not on this machine. Name its "
                    "architecture, as in --config.model.name=vit_b16."
                )
            config.init = None
        # Where the resolution is left to the data, the data is needed after all.
        sized = config.resolution is not None or local_init or not config.dataset
        if not (is_stated(config, "num_classes", "train_size") and sized):
            return cls(config)
        task = cls.__new__(cls)
        Task.__init__(task, config)
        known = read_source(config.init, config.init_grid).description if local_init else None
        _resolve_preprocessing(config, known, None)
        _resolve_model(config, known, new_head=not known or known.num_classes != config.num_classes)
        task._create_model()
        return task

    def _create_model(self) -> dict[str, Any]:
        """Also derives the fields that depend on the model. Gives its options."""
        config = self.config
        budget.derive_loops(config.model)
        options = {key: value for key, value in config.model.items() if key != "name"}
        self.preprocessing = Preprocessing(config.resolution, **config.preprocess)
        self.model = registry.create_model(
            config.model.name, config.num_classes, dtype=config.dtype, **options
        )
        budget.derive(config, lambda: shapes.measure(self.model, self.preprocessing.shape).macs)
        return options

    def init(self, key: jax.Array) -> Variables:
        return shapes.initializer(self.model, self.preprocessing.shape)(key)

    def pretrained(self) -> Arrays:
        arrays, self._pretrained = self._pretrained, {}  # The host's copy is needed only once.
        return arrays

    def batches(self) -> grain.MapDataset[Batch]:
        def transform(example: tuple[Any, int], rng: np.random.Generator) -> Batch:
            return {"image": self.augment(example[0], self.preprocessing, rng), "label": example[1]}

        return training_batches(
            self.train, transform, batch=self.config.batch, seed=self.config.seed
        )

    def largest_batch(self) -> Batch:
        return {
            "image": np.zeros((1, *self.preprocessing.shape), np.uint8),
            "label": np.zeros(1, np.int32),
        }

    def loss(self, variables: Variables, batch: Batch, key: jax.Array) -> Loss:
        logits, collections = self.model.apply(
            variables,
            self.preprocessing.normalize(batch["image"]),
            train=True,
            rngs={"dropout": key},
            mutable=[name for name in variables if name != "params"],
        )
        logits, labels = jnp.float32(logits), batch["label"]
        targets = jax.nn.one_hot(labels, logits.shape[-1])
        targets = optax.smooth_labels(targets, self.config.label_smoothing)
        losses = scoring.LOSSES[self.config.loss](logits, targets)
        accuracy = Mean((logits.argmax(-1) == labels).sum(), len(labels))
        return Loss(losses.sum(), len(labels), {"accuracy": accuracy}, dict(collections))

    def evaluators(self) -> list[Evaluator]:
        if not len(self.held_out):
            return []
        batch, loss = self.config.batch_eval, self.config.loss
        return [scoring.evaluator(self.model, self.preprocessing, self.held_out, batch, loss)]

    def metadata(self) -> dict[str, Any]:
        return self.description.to_json()


def _check_given(config: ConfigDict) -> None:
    require_exact_fields(config, classification_config())
    if not config.init and not config.model.name:
        raise UserError(
            "The config names no weights to start from. Add --config.init=SOURCE, such as "
            "google/vit-base-patch16-224, or --config.model.name=NAME to train from scratch."
        )
    if config.model.name:
        registry.default_options(config.model.name)  # Refuses an unknown name before any reading.
    check_choice("loss", config.loss, scoring.LOSSES)
    check_number("label_smoothing", config.label_smoothing, below=1)


def _resolve_model(config: ConfigDict, init: Description | None, *, new_head: bool) -> None:
    given = config.model.to_dict()
    name = given.pop("name")
    left_open = {key: given.pop(key) for key in budget.LOOP_OPTIONS if given.get(key, 0) is None}
    if init:
        name = name or init.model
        options = inherit_options(init, name, given, config.resolution, new_head=new_head)
    else:
        options = registry.resolve_options(name, given)
    left_open = {key: None for key in left_open if key in options}  # Not every model scans.
    config.model = ConfigDict({"name": registry.canonical_name(name), **options, **left_open})


def _resolve_preprocessing(
    config: ConfigDict, init: Description | None, shape: tuple[int, ...] | None
) -> None:
    if init:
        default = init.preprocessing
    elif shape:
        default = Preprocessing((shape[0], shape[1]), shape[2])
    else:
        default = Preprocessing()
    given = {key: value for key, value in config.preprocess.items() if value is not None}
    if config.resolution is not None:
        given["resolution"] = config.resolution
    resolved = dataclasses.asdict(dataclasses.replace(default, **given))
    config.resolution = resolved.pop("resolution")
    config.preprocess = ConfigDict(resolved)
