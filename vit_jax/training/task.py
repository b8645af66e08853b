"""What the trainer asks of a task, and the registry of tasks."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import grain
import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from vit_jax.core.errors import UserError, unknown
from vit_jax.core.trees import Variables
from vit_jax.data.loader import Batch
from vit_jax.data.summary import Inspection
from vit_jax.training.config import trainer_config
from vit_jax.training.metrics import Mean


@dataclasses.dataclass(frozen=True)
class Loss:
    """A loss as a sum and a weight, so that accumulation and devices divide only once.

    Attributes:
      total: the loss, summed over the batch.
      weight: what it was summed over: examples, tokens or pixels.
      metrics: logged as `train/NAME`.
      collections: the Flax collections that this pass updated, such as "batch_stats".
    """

    total: jax.Array
    weight: jax.Array | float
    metrics: Mapping[str, Mean] = dataclasses.field(default_factory=dict)
    collections: Variables = dataclasses.field(default_factory=dict)


class Task(abc.ABC):
    """A model, data, a loss and evaluators. The trainer owns everything else.

    `__init__` checks the input and fills in the config's unset fields, among them `train_size` if
    the run is given in epochs. It must write nothing. On a resume the config is the resolved one.

    Attributes:
      config: the run's config.
      saved: on a resume, what `metadata` gave for the checkpoint; otherwise None.
      seen: how many examples of the evaluation split it is trained on, logged as `eval/seen`.
    """

    seen = 0
    unit = "examples"  # What the progress bar counts.
    start_name = "start"  # What the logs call the model of step 0.

    def __init__(self, config: ConfigDict, saved: Mapping[str, Any] | None = None) -> None:
        self.config = config
        self.saved = saved

    @classmethod
    def default_config(cls) -> ConfigDict:
        """Gives a value to each field that was added after a workdir was written."""
        return trainer_config("")

    @classmethod
    def for_plan(cls, config: ConfigDict) -> "Task":
        """A task of which only `init`, `largest_batch` and `loss` need work, and only in shape.

        Override it to plan from what the config states, without the data.
        """
        return cls(config)

    @classmethod
    def inspect(cls, config: ConfigDict) -> Inspection:
        """How the task understands the config's data, for the command `inspect`."""
        raise UserError(f"The task {config.task!r} cannot say how it reads its data.")

    @abc.abstractmethod
    def init(self, key: jax.Array) -> Variables:
        """Fresh variables; runs under jit. Only "params" is trained, the rest is carried along."""

    def pretrained(self) -> Mapping[str, np.ndarray]:
        """Arrays that replace those of `init`, by names such as "params/head/kernel"."""
        return {}

    def warm_start(self) -> Callable[[Variables, Mesh], Mapping[str, np.ndarray]] | None:
        """A function that fits some arrays to the data before the first step, such as a head.

        It gives them as `pretrained` does, and may revise the rates that the task has derived.
        Step 0 is then saved and evaluated.
        """
        return None

    @abc.abstractmethod
    def batches(self) -> grain.MapDataset[Batch]:
        """The batch of every step, counted from 0. See `training_batches`."""

    def largest_batch(self) -> Batch:
        """Where batches differ in shape, the one that needs the most memory.

        Only its types and the shapes of its rows are used.
        """
        return self.batches()[0]

    def prepare(self, batch: Batch, key: jax.Array) -> Batch:
        """Runs under jit on the whole batch, before it is divided: the place to mix examples."""
        return batch

    @abc.abstractmethod
    def loss(self, variables: Variables, batch: Batch, key: jax.Array) -> Loss:
        """Runs under jit, on the prepared batch or on a part of its rows; with SAM, twice."""

    def evaluators(self) -> Sequence[Callable[[Variables, Mesh], Mapping[str, Any]]]:
        """Their results, numbers, text or pictures, are logged as `eval/NAME`. See `Evaluator`."""
        return ()

    def metadata(self) -> dict[str, Any]:
        """What gives the weights their meaning, as JSON data. Every checkpoint holds it."""
        return {}


_tasks: dict[str, type[Task]] = {}


def register_task(name: str, task: type[Task] | None = None) -> Any:
    """Lets `config.task = name` choose a subclass of `Task`. Also a decorator."""
    if task is None:
        return functools.partial(register_task, name)
    if not (isinstance(task, type) and issubclass(task, Task)):
        raise UserError(f"Task {name!r} must be a subclass of vit_jax.Task, not {task!r}.")
    # Running a notebook's cell again defines the same class anew, which may replace itself.
    if _tasks.get(name, task).__qualname__ != task.__qualname__:
        raise UserError(f"The task name {name!r} is taken by {_tasks[name].__qualname__}.")
    _tasks[name] = task
    return task


def find_task(name: str) -> type[Task]:
    if name not in _tasks:
        raise unknown("task", name, _tasks)
    return _tasks[name]
