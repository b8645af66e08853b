"""A task on a registered model: from the config and `init` to the model and its first weights."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import jax
from jax import Array
from ml_collections import ConfigDict

from vit_jax.core.errors import UserError, a_few
from vit_jax.core.fields import Fields, Several, checked
from vit_jax.core.log import log
from vit_jax.core.trees import Variables, named_leaves, whole_modules
from vit_jax.data.dataset import can_choose_by
from vit_jax.data.image.preprocessing import Preprocessing
from vit_jax.data.sources.tfds import for_any_directory
from vit_jax.layers.intermediates import LOSSES, SOWN
from vit_jax.layers.roles import Roles
from vit_jax.models.common import shapes
from vit_jax.models.common.inheriting import backbone_in, inherit_arrays, inherit_options
from vit_jax.models.common.model import Model
from vit_jax.models.common.registry import find_model, listed_specs, split_name
from vit_jax.models.common.spec import ModelSpec
from vit_jax.models.formats.sources import is_at_hand, read_source
from vit_jax.tasks.common.pretrained import Pretrained
from vit_jax.training.config import TrainerConfig
from vit_jax.training.optim.gradients import as_parts
from vit_jax.training.task import TASKS, Task
from vit_jax.weights.description import Arrays, Description

_LOOPS = {"scan": 12, "remat": 24}  # Left as None, each is on beyond so many blocks.


class ModelFields(Fields):
    name: str | None = None  # A registered model. `model.OPTION` sets any of its options.


class ModelTask(Task):
    """Its runs can be loaded, exported and fine-tuned from. A subclass adds batches and a loss.

    Attributes:
      Predictor: what `load` returns for its runs.
      preprocessing, labels: the model's input and its classes. A subclass may set both.
      recipe: the shipped config that messages suggest for this task.
      data: what `open_data` gave; None in a plan that does without.
      earlier: the description in the checkpoint on a resume, or else that of `init`, if any.
      keeps_head: the layer for the classes is taken from `init` too.
      description, model, first_arrays: the run's own, from `derive` on.
    """

    class Config(TrainerConfig):
        dataset: str | None = None  # A folder, a file, `tfds:NAME`, `digits`, or a Python object.
        train_split: str | None = None  # The split to train on. None: `train`.
        # The split to evaluate on. None: `val`, or a part set aside. Without `use_best`, a task on
        # labelled files takes `test` before it sets a part aside.
        eval_split: str | None = None
        model: ModelFields = ModelFields()
        init: str | None = None  # The weights to start from: a path, a hub name or a loaded model.
        new_params: Several[str] = ()  # Globs of the parameters that `init` need not have.

    Predictor: ClassVar[Any] = Pretrained
    input_format: ClassVar[Any] = Preprocessing  # None if it reads no files.
    recipe: ClassVar[str | None] = None
    preprocessing: Any = None
    labels: Sequence[str] = ()
    keeps_head = False

    def read_inputs(self, *, planning: bool) -> None:
        config = self.config
        self.check_given()
        if config.lora.rank and not (config.init or planning):
            raise UserError("LoRA adapts trained weights. Add --config.init=SOURCE.")
        if planning and (teacher := config.get("teacher.source")) and not is_at_hand(teacher):
            raise UserError(f"A plan downloads nothing, and {teacher} is not on this machine.")
        if planning and config.init and not is_at_hand(config.init):
            if not config.model.name:
                raise UserError(
                    f"A plan downloads nothing, and {config.init} is not on this machine. Name its "
                    "architecture with --config.model.name."
                )
            config.init = None
        self.data: Any = None if planning and self.is_stated() else self.open_data()
        # A resumed run has all it needs in its config and checkpoint; `init` may be long gone.
        starts = config.init and not self.saved
        source = read_source(config.init, config.get("init_grid")) if starts else None
        self.earlier: Any = Description.from_json(self.saved) if self.saved else None
        if source:
            self.earlier = source.description
            self._check_source(source.description)
        if not self.saved:
            config.model.name = self.choose_model()
        self.description = self.describe()
        self.model: Any = self.Predictor.create_model(self.description, config.dtype)
        self.first_arrays: Arrays = {}
        if source:
            how = dict(keep_head=self.keeps_head, zero_head=self.Predictor.zeroes_head)
            target = self.description, self.model, self.abstract_variables
            self.first_arrays, _ = inherit_arrays(
                source, *target, new_params=config.new_params, **how
            )
            if config.lora.rank:
                self._train_new_params_whole()
        self.derive()
        if config.patience and not can_choose_by(config.eval_split or "val"):
            raise UserError(
                f"patience needs validation data. Stopping by the split {config.eval_split!r} "
                "would flatter its score. Set eval_split=holdout, or leave patience unset."
            )
        config.dataset = config.dataset and for_any_directory(config.dataset)

    def check_given(self) -> None:
        """Refuses fields that do not go together, before any data or weights are read."""
        if name := self.config.model.name:
            self._check_input(find_model(name))
        elif not self.config.init:
            raise UserError(
                "The config names no weights to start from. Add --config.init=SOURCE, or "
                "--config.model.name=NAME to train from scratch."
            )

    def is_stated(self) -> bool:
        """Whether the config tells a plan all that the data would."""
        return False

    def open_data(self) -> Any:
        """Runs before `init` is read, so that a mistake shows before a download."""
        return None

    def choose_model(self) -> str:
        """`model.name` may give the head, the backbone or both, and `init` gives the rest."""
        name, earlier = self.config.model.name, self.earlier
        if not name and self.continues:
            return earlier.model
        head, backbone = split_name(name or "")
        backbone = backbone or (backbone_in(earlier)["model"] if earlier else "")
        return f"{head}_{backbone}" if head else backbone

    def describe(self) -> Description:
        """What every checkpoint will say of the model."""
        earlier, labels = self.earlier, tuple(self.labels) or None
        if not self.preprocessing:
            self.preprocessing = earlier.preprocessing if earlier else Preprocessing()
        self.keeps_head = self.continues and earlier.labels == labels
        return self.new_description(num_classes=len(self.labels), labels=labels)

    def derive(self) -> None:
        """Fills in the fields that depend on the model or on its first weights."""

    @classmethod
    def suits(cls, dataset: str, fields: Mapping[str, Any]) -> float:
        """`inspect` reads data by the `recipe` of the task that gives the most."""
        return 0

    @property
    def continues(self) -> bool:
        """Whether the weights to start from are of this kind of task."""
        if self.earlier and not self.earlier.task:
            return find_model(self.earlier.model).kind.gives in self.Predictor.reads
        return bool(self.earlier) and self.earlier.task in self._lineage()

    def default_options(self, **options: Any) -> None:
        """Of the model, where the config does not set them."""
        self.config.model = ConfigDict(options | self.config.model.to_dict())

    def new_description(self, **fields: Any) -> Description:
        """Fills in the options in `config.model` too."""
        given = self.config.model.to_dict()
        self._check_input(spec := find_model(given.pop("name")))
        if (reads := self.Predictor.reads) and spec.kind.gives not in reads:
            raise UserError(
                f"{spec.name} gives {spec.kind.gives}, not {reads[0]}. {self._advice(spec)}"
            )
        options = self._resolve_options(spec, given)
        self.config.model = ConfigDict({"name": spec.name, **options})
        # The first task with this predictor, so that loading needs none of a subclass's code.
        task = next(k for k, v in self._lineage().items() if v.Predictor is self.Predictor)
        fields |= dict(task=task, backbone=spec.describe_backbone(options))
        return Description(spec.name, options, preprocessing=self.preprocessing, **fields)

    @functools.cached_property
    def abstract_variables(self) -> Variables:
        return shapes.abstract_variables(self.model, getattr(self.preprocessing, "shape", None))

    def init(self, key: Array) -> Variables:
        return shapes.initializer(self.model, getattr(self.preprocessing, "shape", None))(key)

    def pretrained(self) -> Arrays:
        arrays, self.first_arrays = self.first_arrays, {}  # The host's copy is needed only once.
        return arrays

    def roles(self) -> Roles:
        return self.model.roles() if isinstance(self.model, Model) else Roles()

    def metadata(self) -> dict[str, Any]:
        return self.description.to_json()

    def apply(
        self,
        variables: Variables,
        *inputs: Any,
        key: Array,
        method: Any = None,
        sown: str | Sequence[str] = LOSSES,
    ) -> tuple[Any, Variables]:
        """A training pass: the output, and the collections to hand to `Loss`.

        They include the layers' losses and metrics, and the collections `sown`. In a task on the
        `whole_batch`, it is this pass that runs in `accum_steps` parts, unless the model has state.
        """
        others = variables.keys() - {"params"}
        more = [sown] if isinstance(sown, str) else sown
        how = dict(train=True, method=method, mutable=[*others, *SOWN, *more])

        def run(inputs: Any, key: Array) -> tuple[Any, Variables]:
            output, updated = self.model.apply(variables, *inputs, rngs={"dropout": key}, **how)
            return output, dict(updated)

        return self.in_parts(run, inputs, key, whole=bool(others))

    def in_parts(self, run: Any, inputs: Any, key: Array, *, whole: bool) -> tuple[Any, Variables]:
        """`run(inputs, key)`, which gives an output and collections, as `apply` divides it."""
        if whole or not self.whole_batch or (parts := self.config.accum_steps or 1) == 1:
            return run(inputs, key)
        turns = as_parts(inputs, parts), jax.random.split(key, parts)
        outputs, updated = jax.lax.map(jax.checkpoint(lambda turn: run(*turn)), turns)
        whole = jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:]), outputs)
        return whole, jax.tree.map(lambda x: x.mean(0), updated)

    def given_dataset(self) -> str:
        if not self.config.dataset:
            raise UserError("The config names no data set. Add --config.dataset=FOLDER.")
        return self.config.dataset

    def has_fields(self, *fields: str) -> bool:
        """For `is_stated`. It is an error if there is no data either."""
        unset = [field for field in fields if self.config[field] is None]
        if unset and not self.config.dataset:
            flags = " ".join(f"--config.{field}=N" for field in unset)
            raise UserError(f"A plan needs the size of the data. Add {flags}, or --config.dataset.")
        return not unset

    def _train_new_params_whole(self) -> None:
        params = named_leaves(self.abstract_variables["params"])
        new = [name for name in params if f"params/{name}" not in self.first_arrays]
        given = checked("lora.whole", self.config.lora.whole, Several[str])
        self.config.lora.whole = tuple(dict.fromkeys([*given, *whole_modules(new, params)]))

    def _resolve_options(self, spec: ModelSpec, given: dict[str, Any]) -> dict[str, Any]:
        left_open = [name for name in _LOOPS if given.get(name, 0) is None and not given.pop(name)]
        if self.earlier and spec.body.sized_by_source:
            if not self.saved:
                log.info(f"{self.config.init} sets the model's size, whatever the config says.")
            had = find_model(self.earlier.model).defaults
            sizes = {x for x in had if not spec.is_for_training(x)} - spec.body.free_options
            given = {x: given[x] for x in spec.defaults if x in given and x not in sizes}
        given |= spec.body.options_for(self.preprocessing)
        if self.earlier:
            size, is_new = getattr(self.preprocessing, "resolution", None), not self.keeps_head
            options = inherit_options(self.earlier, spec, given, size, new_head=is_new)
        else:
            options = spec.resolve(given)
        # Unrolled blocks run fastest, but many take long to compile.
        return options | {x: options.get("depth", 0) > _LOOPS[x] for x in left_open if x in options}

    def _lineage(self) -> dict[str, Any]:
        """The registered tasks that it is built on, and then itself."""
        bases = reversed(type(self).__mro__)
        found = {name: x for base in bases for name, x in TASKS.added.items() if x is base}
        return {name: x for name, x in found.items() if issubclass(x, ModelTask)}

    def _check_source(self, source: Description) -> None:
        had, wanted = source.preprocessing, self.input_format
        if not (wanted.of(had) if had and wanted else had is wanted):
            raise UserError(
                f"{self.config.init} is a model of {_kind(had)}, and this run is on "
                f"{_kind(wanted)}. {self._advice(find_model(source.model))}"
            )

    def _check_input(self, spec: ModelSpec) -> None:
        if (takes := spec.body.takes) and (kind := _kind(self.input_format)) not in takes:
            raise UserError(
                f"{spec.name} is a model of {takes[0]}, not of {kind}. {self._advice(spec)}"
            )

    def _advice(self, spec: ModelSpec) -> str:
        def fits(task: Any, spec: ModelSpec) -> bool:
            takes_it = _kind(task.input_format) in spec.body.takes
            return takes_it and spec.kind.gives in task.Predictor.reads

        recipes = (x.recipe for x in tasks_with_recipes() if fits(x, spec))
        models = {x.kind: x.name for x in reversed(listed_specs()) if fits(self, x)}
        others = f", or take a model such as {a_few(sorted(models.values()), 12)}" if models else ""
        return f"Train it with --config={next(recipes, 'FILE.py')}{others}."


def tasks_with_recipes() -> Iterator[Any]:
    return (task for task in TASKS.values() if vars(task).get("recipe"))


def _kind(input_format: Any) -> str:
    return input_format.kind if input_format else "text"
