"""What this package's tasks share: from a data set and `init` to a model and its first weights."""

import abc
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from vit_jax.core.errors import UserError, check_count
from vit_jax.core.log import log
from vit_jax.core.trees import Variables
from vit_jax.data import leaks, summary
from vit_jax.data.dataset import Dataset, Examples, can_choose_by
from vit_jax.data.image import depth
from vit_jax.data.image.preprocessing import Preprocessing
from vit_jax.data.input_format import InputFormat
from vit_jax.data.sources.tfds import for_any_directory
from vit_jax.data.summary import Inspection
from vit_jax.models import registry, shapes
from vit_jax.models.perceiver import Perceiver
from vit_jax.tasks import budget, heads, inspecting
from vit_jax.tasks.resolving import resolve_model, resolve_preprocessing
from vit_jax.training.config import (
    check_stated,
    derive_steps,
    drop_remote_init,
    is_stated,
    require_exact_fields,
    trainer_config,
)
from vit_jax.training.task import Task
from vit_jax.weights.adapt import adapt, log_report
from vit_jax.weights.sources import read_source
from vit_jax.weights.stored import Arrays, Description

_OTHER_MODELS = dict(
    image="Train it with --config=video.",
    video="Name a video model, such as timesformer or vivit, which takes its size from `init`.",
)


def image_config(task: str) -> ConfigDict:
    """The trainer's fields and the shared ones. Unset ones come from the data or from `init`."""
    config = trainer_config(task)
    config.dataset = placeholder(str)
    config.train_split = placeholder(str)
    config.train_examples = placeholder(int)
    config.eval_split = placeholder(str)
    config.eval_examples = placeholder(int)
    config.num_classes = placeholder(int)

    config.model = ConfigDict(dict(name=placeholder(str)))
    config.init = placeholder(str)
    config.init_grid = placeholder(object)
    config.reset_head = False
    config.keep_head = False

    config.resolution = placeholder(object)
    config.preprocess = ConfigDict(
        dict(
            channels=placeholder(int),
            mean=placeholder(tuple),
            std=placeholder(tuple),
            interpolation=placeholder(str),
            crop_fraction=placeholder(float),
            value_range=placeholder(tuple),
        )
    )
    return config


class ImageTask(Task):
    """
    Attributes:
      train, held_out: the examples, whose labels are indices into the model's classes.
      description: what every checkpoint says of the model.
    """

    unit = "images"
    input_format: ClassVar[type[InputFormat]] = Preprocessing
    description: Description
    held_out_size = 0  # Before `eval_examples` takes its sample. A plan has none.

    def __init__(self, config: ConfigDict, saved: Mapping[str, Any] | None = None) -> None:
        super().__init__(config, saved)
        self.check_given()
        if not config.dataset:
            raise UserError("The config names no data set. Add --config.dataset=FOLDER.")
        data = self.open_data().trained_on(config.train_split)
        # A resumed run has all it needs in its config and checkpoint; `init` may be long gone.
        init = read_source(config.init, config.init_grid) if config.init and not saved else None
        past = leaks.Past.of(saved, init.description.memory if init else None)
        data = data.knowing(past.memory_for(fingerprint := data.fingerprint()))
        whole, held_out = self._divide(data)
        train = _sample(whole, config.train_examples)
        if saved:
            head = heads.for_resume(data, Description.from_json(saved))
        else:
            known = init.description if init else None
            reset = config.reset_head or not (
                known and type(known.preprocessing) is self.input_format
            )
            head = heads.choose(data, whole, None if reset else known, keep=config.keep_head)
            check_stated(config, train_size=len(train), num_classes=head.size)
            self._resolve(known, train, new_head=not head.kept)

        is_holdout = data.is_slice_of_train(config.eval_split)
        checked = leaks.check_run(train, held_out, past, fingerprint, config, is_holdout=is_holdout)
        held_out, self.seen = checked.scored, checked.seen
        summary.log_run(data.summary(), train, held_out, config.eval_split)
        if not len(held_out):
            log.warning(f"{data.name} has no example that is not trained on, so none is evaluated.")
        if config.use_best and not (len(held_out) and can_choose_by(config.eval_split)):
            log.info(f"Nothing is chosen by the split {config.eval_split!r}: the last step counts.")
            config.use_best = False

        config.dataset = for_any_directory(config.dataset)
        self.train, self.held_out_size = train.relabel(head.index), len(held_out)

        self.build(head, data)
        self.description = dataclasses.replace(
            self.description,
            data_fingerprint=checked.fingerprint,
            memory=checked.memory,
            columns=data.columns,
        )
        if config.eval_examples and config.eval_examples < len(held_out):
            log.info(f"Evaluating on {config.eval_examples:,} of {len(held_out):,} examples.")
            held_out = held_out.sample(config.eval_examples)
        self.held_out = held_out.relabel(head.index)
        if init:
            options = self.description.options
            arrays, report = adapt(init, self.abstract_variables, options, keep_head=head.kept)
            log_report(init.source, config.model.name, report)
            self._pretrained |= arrays
        if config.augment.get("flip") and not saved:
            log.info(
                "Half of the examples are mirrored. If that changes a class, set "
                "augment.flip=false."
            )
        self.derive_optimizer()
        if config.use_best:
            budget.derive_evaluations(config, len(held_out))

    @classmethod
    def for_plan(cls, config: ConfigDict) -> Task:
        task = cls.__new__(cls)
        Task.__init__(task, config)
        task.check_given()
        drop_remote_init(config, "vit_b16")
        # Where the resolution is left to the data, the data is needed after all.
        sized = task.is_sized() or config.init or not config.dataset
        if not (is_stated(config, "num_classes", "train_size") and sized):
            return cls(config)
        known = read_source(config.init, config.init_grid).description if config.init else None
        task._resolve(known, None, new_head=not known or known.num_classes != config.num_classes)
        task.build(heads.Head(config.num_classes, None, np.zeros(0), kept=False), None)
        task.derive_optimizer()
        return task

    @classmethod
    def inspect(cls, config: ConfigDict) -> Inspection:
        task = cls.__new__(cls)
        Task.__init__(task, config)
        data = task.open_data().trained_on(config.train_split)
        return inspecting.inspect(data, cls.input_format())

    def check_given(self) -> None:
        """Before any data or weights are read."""
        config = self.config
        require_exact_fields(config, self.default_config())
        if not config.init and not config.model.name:
            raise UserError(
                "The config names no weights to start from. Add --config.init=SOURCE, such as "
                "google/vit-base-patch16-224, or --config.model.name=NAME to train from scratch."
            )
        if config.model.name:
            self.check_model(config.model.name)
        if config.keep_head and config.reset_head:
            raise UserError("keep_head and reset_head contradict each other. Set one to false.")
        for field in ("train_examples", "eval_examples"):
            if config[field] is not None:
                check_count(field, config[field])

    def check_model(self, name: str) -> None:
        kinds = registry.kinds_taken(name)  # Also refuses an unknown name.
        if kinds and self.input_format.kind not in kinds:
            other = _OTHER_MODELS.get(self.input_format.kind, "Name perceiver instead.")
            raise UserError(
                f"{name} takes {kinds[0]}s, not {self.input_format.media.plural}. {other}"
            )

    def is_sized(self) -> bool:
        """Whether the shape of an input is known without the data."""
        return self.config.resolution is not None

    def resolve_input(self, init: Description | None, train: Examples | None) -> None:
        resolve_preprocessing(self.config, init, train)

    @abc.abstractmethod
    def open_data(self) -> Dataset: ...

    @abc.abstractmethod
    def choose_model(self, init: Description | None) -> str:
        """Its name. It may also fill in fields that `init` must not decide."""

    @abc.abstractmethod
    def derive_budget(self) -> None:
        """Fills in the batch and the length of the run, if the recipe leaves them open."""

    def check_built(self) -> None:
        """Once there is a model, and before the budget is derived."""

    def derive_optimizer(self) -> None:
        """Fills in the rates that the recipe leaves open, once the first weights are known."""

    def build(self, head: heads.Head, data: Dataset | None) -> None:
        """The model, and the fields that depend on it. A plan has no `data`."""
        config = self.config
        budget.derive_loops(config.model)
        options = {key: value for key, value in config.model.items() if key != "name"}
        self.preprocessing = self.make_preprocessing()
        self.model = registry.create_model(
            config.model.name, config.num_classes, dtype=config.dtype, **options
        )
        self.check_built()
        self.derive_budget()
        derive_steps(config)
        self.description = Description(
            config.model.name,
            options,
            config.num_classes,
            head.labels,
            self.preprocessing,
            multi_label=bool(data and data.multi_label),
        )
        self._pretrained: Arrays = {}

    def make_preprocessing(self) -> InputFormat:
        fields = self.config.preprocess.to_dict()
        if self.saved:  # A run of 0.1.0 has it in neither place.
            fields["value_range"] = self.saved["preprocessing"].get("value_range", depth.WHOLE)
        return Preprocessing(self.config.resolution, **fields)

    @functools.cached_property
    def abstract_variables(self) -> Variables:
        return shapes.abstract_variables(self.model, self.preprocessing.shape)

    def count_macs(self) -> int:
        return shapes.measure(self.model, self.preprocessing.shape).macs

    def init(self, key: jax.Array) -> Variables:
        return shapes.initializer(self.model, self.preprocessing.shape)(key)

    def pretrained(self) -> Arrays:
        arrays, self._pretrained = self._pretrained, {}  # The host's copy is needed only once.
        return arrays

    def apply(
        self, variables: Variables, pixels: jax.Array, key: jax.Array, more: str
    ) -> tuple[jax.Array, list[jax.Array], Variables]:
        """A training pass: the logits, those sown into `more`, and the updated collections."""
        logits, collections = self.model.apply(
            variables,
            self.preprocessing.normalize(pixels),
            train=True,
            rngs={"dropout": key},
            mutable=[*variables.keys() - {"params"}, more],
        )
        collections = dict(collections)
        return jnp.float32(logits), jax.tree.leaves(collections.pop(more, ())), collections

    def metadata(self) -> dict[str, Any]:
        return self.description.to_json()

    def _divide(self, data: Dataset) -> tuple[Examples, Examples]:
        """The examples to train on and to evaluate on. It fills in `eval_split`."""
        config = self.config
        if config.eval_split is not None:
            return data.for_training(config.eval_split)
        config.eval_split = data.first_split("val", *(() if config.use_best else ("test",)))
        if not len((parts := data.for_training(config.eval_split))[1]):  # `init` has seen it all.
            config.eval_split = data.first_split("test")
            return data.for_training(config.eval_split)
        return parts

    def _resolve(self, init: Description | None, train: Examples | None, *, new_head: bool) -> None:
        kind = self.input_format.kind
        if init and (had := init.preprocessing.kind) != kind and (had, kind) != ("image", "video"):
            raise UserError(
                f"{self.config.init} is a model of {had}, and this run is on {kind}. Take "
                f"{'--config=video' if had == 'video' else 'a config'} for it, or another `init`."
            )
        self.config.model.name = self.choose_model(init)
        self.check_model(self.config.model.name)
        self.resolve_input(init, train)
        if registry.is_kind(self.config.model.name, Perceiver):
            with self.config.model.unlocked(), self.config.model.ignore_type():
                self.config.model.inputs = self.make_preprocessing().modalities
        resolve_model(self.config, init, new_head=new_head)


def _sample(train: Examples, count: int | None) -> Examples:
    if count and count > len(train):
        log.warning(f"train_examples is {count:,}, but there are only {len(train):,} to use.")
    return train.sample(count) if count and count < len(train) else train
