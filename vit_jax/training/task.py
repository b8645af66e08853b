"""What the trainer asks of a task, and the registry of tasks."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import grain
import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from vit_jax.core.errors import UserError
from vit_jax.core.registry import RECIPES, Registry
from vit_jax.core.trees import Variables
from vit_jax.data.loader import Batch
from vit_jax.data.summary import Inspection
from vit_jax.layers.roles import Roles
from vit_jax.training.config import TrainerConfig, check_config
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


@dataclasses.dataclass(frozen=True)
class Objective:
    """A loss, and the parameters that it trains with an optimizer of its own.

    Attributes:
      loss: a function like `Task.loss`.
      params: a glob, or several, of parameters or modules.
      optimizer: the config's fields that differ for it, such as `{"base_lr": 4e-4}`.
      whole_batch: its loss compares examples with each other, so it always gets the whole batch.
      roles: for its optimizer, if they are not the task's.
      start, every: it rests for `start` steps, and then trains once in `every`. Its schedule spans
        the steps in which it trains.
    """

    loss: Callable[..., Loss]
    params: str | Sequence[str] = "*"
    optimizer: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    whole_batch: bool = False
    roles: Roles | None = None
    start: int = 0
    every: int = 1


class Task(abc.ABC):
    """Variables, data, a loss and evaluators. The trainer owns everything else.

    The constructor and `read_inputs` check the input and fill in the config's unset fields, among
    them `train_size` if the run is given in epochs. They must write nothing.

    Attributes:
      Config: declares the config's fields. Subclass it to add some.
      config: the run's config. On a resume it is the one that the first launch filled in.
      saved: on a resume, what `metadata` gave for the checkpoint; otherwise None.
      seen: how many examples of the evaluation split it is trained on, logged as `eval/seen`.
      whole_batch: the loss compares examples with each other, so it always gets the whole batch.
      has_members: its config holds other tasks' configs, as `tasks.NAME`.
      may_change: the fields that a resume may set anew, since they do not change what is learned.
    """

    Config: ClassVar[Any] = TrainerConfig
    seen = 0
    unit = "examples"  # What the progress bar counts.
    start_name = "start"  # What the logs call the model of step 0.
    whole_batch = False
    has_members = False
    may_change: ClassVar[tuple[str, ...]] = (
        *("mesh.fsdp", "mesh.model", "accum_steps", "batch_eval", "model.remat", "model.scan"),
        *("log_every", "eval_every", "checkpoint_every", "checkpoint_minutes", "keep_checkpoints"),
        *("profile_steps", "max_unreadable", "tfds_data_dir", "patience"),
    )

    def __init__(self, config: ConfigDict, saved: Mapping[str, Any] | None = None) -> None:
        self.config = config
        self.saved = saved

    @classmethod
    def default_config(cls) -> ConfigDict:
        """A config for this task, with every field at its default."""
        config = cls.Config.as_config()
        config.task = next((name for name, task in TASKS.added.items() if task is cls), "")
        return config

    @classmethod
    def for_plan(cls, config: ConfigDict) -> "Task":
        """The task for `plan`. Override it if the constructor reads data that a plan can spare."""
        return cls(config)

    def read_inputs(self, *, planning: bool) -> None:  # noqa: B027
        """Reads data and weights. A plan uses only the shapes of variables and batches."""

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

    def loss(self, variables: Variables, batch: Batch, key: jax.Array) -> Loss:
        """Runs under jit, on the prepared batch or on a part of its rows; with SAM, twice.

        If it has an argument `step`, it is also given the number of finished steps.
        """
        raise UserError(f"{type(self).__name__} must define `loss` or `objectives`.")

    def objectives(self) -> Mapping[str, Objective]:
        """Each step trains these in turn, and each sees the updates of those before it."""
        return {"loss": Objective(self.loss, whole_batch=self.whole_batch)}

    def after_step(self, variables: Variables, step: jax.Array) -> Variables:
        """Runs under jit after each update: the place to move a momentum teacher."""
        return variables

    def check_progress(self, step: int, means: Mapping[str, float]) -> None:  # noqa: B027
        """Sees the logged means before each checkpoint, and may raise `TrainingDiverged`."""

    def roles(self) -> Roles:
        """What layer decay, `frozen`, the head's rate and sharding need to know of the model."""
        return Roles()

    def evaluators(self) -> Sequence[Callable[[Variables, Mesh], Mapping[str, Any]]]:
        """Their results, numbers, text or pictures, are logged as `eval/NAME`. See `Evaluator`."""
        return ()

    def metadata(self) -> dict[str, Any]:
        """What gives the weights their meaning, as JSON data. Every checkpoint holds it."""
        return {}


TASKS = Registry[type[Task]]("task", "vit_jax.tasks", RECIPES)


def register_task(name: str, task: type[Task] | None = None) -> Any:
    """Lets `config.task = name` choose a subclass of `Task`. Also a decorator."""
    if task is None:
        return functools.partial(register_task, name)
    if not (isinstance(task, type) and issubclass(task, Task)):
        raise UserError(f"Task {name!r} must be a subclass of vit_jax.Task, not {task!r}.")
    # Running a notebook's cell again defines the same class anew, which may replace itself.
    if (taken := TASKS.added.get(name, task).__qualname__) != task.__qualname__:
        raise UserError(f"The task name {name!r} is taken by {taken}.")
    TASKS.added[name] = task
    return task


def create_task(
    config: ConfigDict, saved: Mapping[str, Any] | None = None, *, planning: bool = False
) -> Task:
    kind = TASKS.find(config.get("task", ""))
    check_config(config, kind.Config)
    if config.patience and not saved:
        config.use_best = True
    task = kind.for_plan(config) if planning else kind(config, saved)
    task.read_inputs(planning=planning)
    if config.patience and not (config.best_metric or planning):
        raise UserError("patience needs a score to watch. Set one, as in best_metric=-loss.")
    return task
