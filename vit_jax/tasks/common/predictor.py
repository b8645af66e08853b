"""A model with its weights, as `load` returns it. Each task says how its own is used."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import flax.linen as nn
import jax
import numpy as np
from jax.sharding import Mesh

from vit_jax.core.errors import UserError, a_few, unknown
from vit_jax.core.trees import Variables, named_leaves, replace_leaves
from vit_jax.io.files import PathLike
from vit_jax.models.common.inheriting import inherit_arrays
from vit_jax.models.common.registry import find_model
from vit_jax.models.common.shapes import initializer
from vit_jax.models.formats.sources import read_source
from vit_jax.runtime import meshes
from vit_jax.runtime.compiling import jit_forward
from vit_jax.runtime.precision import rounding_once
from vit_jax.tasks.common.changing import changed
from vit_jax.training.task import TASKS
from vit_jax.weights.description import Arrays, Description, Stored, hold

Result = dict[str, Any]  # JSON data.


class Program(NamedTuple):
    """For StableHLO: `function(variables, *inputs)`, where `inputs` are shapes.

    `about` adds to the model's description in `model.json`, and `files` lie beside that.
    """

    function: Callable[..., Any]
    inputs: tuple[Any, ...]
    about: Mapping[str, Any] = {}
    files: Mapping[str, bytes] = {}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Predictor:
    """A subclass defines `predictions`, `evaluate` and `program`, and the commands call those.

    Their keyword arguments are also options of the commands, as in `--threshold=0.5`. An
    `evaluate` with the argument `findings` gets a `Findings` to fill in for a report.

    Attributes:
      reads: the kinds of `Model.gives` that it serves; empty for any.
      metrics: the results of `evaluate` that a soup may choose by. More must be better.
      may_differ: the description's extras in which the ingredients of a soup need not agree.
      zeroes_head: a new last layer starts at zero.
      model: a plain Flax module.
      variables: for `model.apply`.
      description: what gives the weights their meaning.
      report: what loading resized, reset, dropped or assumed.
      fresh: the arrays that the source lacked, and that loading had to initialise.
      averaged: how many checkpoints the weights are the mean of.
    """

    reads: ClassVar[tuple[str | None, ...]] = ()
    metrics: ClassVar[tuple[str, ...]] = ()
    may_differ: ClassVar[tuple[str, ...]] = ()
    zeroes_head: ClassVar[bool] = False

    model: nn.Module
    variables: Variables
    description: Description
    report: tuple[str, ...] = ()
    fresh: frozenset[str] = frozenset()
    averaged: int = 1

    @classmethod
    def create_model(cls, description: Description, dtype: Any) -> nn.Module:
        spec = find_model(description.model)
        return spec.create(description.options, dtype, num_classes=description.num_classes)

    @classmethod
    def from_stored(
        cls, stored: Stored, dtype: Any = "float32", new_params: Sequence[str] = (), **changes: Any
    ) -> Self:
        """`changes` are the other arguments of `load`."""
        description = changed(stored.description, **changes)
        model = cls.create_model(description, dtype)
        init = initializer(model, description.input_shape)
        abstract = jax.eval_shape(init, jax.random.key(0))
        keep_head = description.num_classes == stored.description.num_classes
        how = dict[str, Any](keep_head=keep_head, zero_head=cls.zeroes_head, new_params=new_params)
        arrays, report = inherit_arrays(stored, description, model, abstract, **how)
        if fresh := frozenset(named_leaves(abstract).keys() - arrays.keys()):
            draw = jax.jit(
                lambda key: {k: v for k, v in named_leaves(init(key)).items() if k in fresh}
            )
            arrays |= draw(jax.random.key(0))
        variables = jax.device_put(replace_leaves(abstract, arrays))
        return cls(model, variables, description, tuple(report), fresh, stored.averaged)

    @property
    def labels(self) -> list[str]:
        """The name of each class; its index as text where the source names none."""
        return list(self.description.names)

    def __call__(self, *inputs: Any) -> Any:
        """The model's output, compiled."""
        return self._forward(self.variables, inputs)

    def predict(self, inputs: Any, **options: Any) -> list[Result]:
        """What the command `predict --json` prints, with one result for each input."""
        return list(self.predictions(inputs, **self.accepted("predictions", options)))

    def predictions(self, inputs: Any) -> Iterator[Result]:
        """The same, one at a time. The command gives its arguments as a list of texts."""
        raise UserError(f"{type(self).__name__} cannot predict, since it defines no `predictions`.")

    def lines(self, result: Result) -> Iterable[str]:
        """One of the predictions, in words."""
        return ["  ".join(f"{name} {value}" for name, value in result.items())]

    def embed(self, inputs: Any) -> np.ndarray:
        """float32 [N, width]: the model's features of each input, to compare or to cluster."""
        return np.stack([vector for _, vector in self.embeddings(inputs)])

    def embeddings(self, inputs: Any) -> Iterator[tuple[str | None, np.ndarray]]:
        """The same, one at a time, each with its file or its text."""
        raise UserError(f"{type(self).__name__} cannot embed, since it defines no `embeddings`.")

    def embed_query(self, query: Any) -> np.ndarray:
        """[N, width] for what `search` is asked. A model of images and text also takes a text."""
        return self.embed([query])

    def generate(self, count: int = 16) -> np.ndarray:
        """New images, as uint8 [count, H, W, C]."""
        raise UserError(
            f"This {self.description.model} makes no new images. The recipes under "
            "`generate` train models that do."
        )

    def evaluate(self, dataset: Any) -> Result:
        raise UserError(f"{type(self).__name__} cannot be scored, since it defines no `evaluate`.")

    def summary(self, result: Result) -> Iterable[str]:
        """The result of `evaluate`, in words."""
        shown = {k: f"{v:.4f}" if isinstance(v, float) else v for k, v in result.items()}
        return [f"{name:<14}{value}" for name, value in shown.items() if name != "seen"]

    def score(self, evaluator: Callable[[Variables, Mesh], Any]) -> Any:
        """Runs an evaluator, such as one of the task's, on these weights and all devices."""
        mesh = meshes.create_mesh()
        return evaluator(meshes.place(self.variables, meshes.replicated(mesh)), mesh)

    def validation_split(self, dataset: Any, tfds_data_dir: PathLike | None) -> str | None:
        """The split on which a soup chooses; None for the one that `evaluate` takes."""
        return "val"

    def program(self) -> tuple[Any, ...]:
        """What the format "stablehlo" holds: the first two fields of `Program`, or more."""
        raise UserError(f"{type(self).__name__} has no StableHLO, since it defines no `program`.")

    def going_on(self) -> tuple[str, dict[str, Any]]:
        """For `compress`: a recipe and its fields, which train all of this model as it is."""
        raise UserError(
            f"Only a classifier or translator can be compressed, not this {self.description.model}."
        )

    def arrays(self) -> Arrays:
        """What an export holds."""
        arrays = {name: np.asarray(leaf) for name, leaf in named_leaves(self.variables).items()}
        if broken := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
            raise UserError(f"{broken[0]} is not finite, so the model is of no use.")
        return arrays

    def as_source(self) -> str:
        """The name by which a config's `init` finds these weights."""
        held = vars(self)["_held"] = hold(self.description, self.arrays())
        return held.source

    def accepted(self, method: str, options: Mapping[str, Any]) -> dict[str, Any]:
        """Those that `method` takes. Another task's option is refused, unless at its default."""
        own = inspect.signature(getattr(self, method)).parameters
        if any(each.kind == each.VAR_KEYWORD for each in own.values()):
            return dict(options)
        for name in options.keys() - own.keys():
            methods = (inspect.signature(getattr(each, method)) for each in predictors())
            others = (each.parameters.get(name) for each in methods)
            if not any(other and other.default == options[name] for other in others):
                names = [name for name, each in own.items() if each.default is not each.empty]
                hint = f"This {self.description.model} takes: {a_few(names, 12) or 'none'}."
                raise unknown("option", name, names, hint)
        return {name: value for name, value in options.items() if name in own}

    def __repr__(self) -> str:
        params = sum(leaf.size for leaf in jax.tree.leaves(self.variables["params"]))
        facts = ", ".join([self.description.model, f"{params:,} parameters", *self._facts()])
        return f"{type(self).__name__}({facts})"

    def _facts(self) -> list[str]:
        return []

    @functools.cached_property
    def _forward(self) -> Callable[[Variables, Any], Any]:
        forward = jit_forward(lambda variables, x: self.model.apply(variables, *x, train=False))
        return rounding_once(forward) if getattr(self.model, "dtype", 0) == "bfloat16" else forward


def predictors() -> Iterator[Any]:
    return (task.Predictor for task in TASKS.values() if hasattr(task, "Predictor"))


def find_predictor(description: Description) -> Any:
    """That of its task, or for another library's weights the one that reads what they give."""
    if description.task:
        task = TASKS.find(description.task, "For a task of your own, --import its file.")
        return getattr(task, "Predictor", Predictor)
    gives = find_model(description.model).kind.gives
    return next((x for x in predictors() if gives in vars(x).get("reads", ())), Predictor)


def load_predictor(source: Any) -> Any:
    """For a model that helps another. `source` may be loaded already."""
    if isinstance(source, Predictor):
        return source
    stored = read_source(source)
    return find_predictor(stored.description).from_stored(stored)
