"""Several tasks at once, as in UniT (Hu and Singh, 2021). Each step trains each of them in turn."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import grain
import jax
from flax.traverse_util import unflatten_dict
from jax.sharding import Mesh

from vit_jax.core.errors import UserError, a_few
from vit_jax.core.fields import Count, Several, checked
from vit_jax.core.log import log
from vit_jax.core.trees import Variables, named_leaves, replace_leaves, select, whole_modules
from vit_jax.data.loader import Batch
from vit_jax.layers.intermediates import SOWN
from vit_jax.tasks.multitask.sharing import SHARED, place
from vit_jax.training.config import MEMBERS, TrainerConfig, derive_schedule, set_unset
from vit_jax.training.optim import freezing
from vit_jax.training.task import Loss, Objective, Task, create_task, register_task
from vit_jax.weights import members
from vit_jax.weights.description import Arrays, Description

# The run's values hold for all its tasks.
_OF_THE_RUN = ("seed", "dtype", "total_steps", "accum_steps")
# Each task's own hold for it.
_OF_A_TASK = (
    *("optimizer", "base_lr", "end_lr", "head_lr_scale", "layer_decay", "warmup_steps"),
    *("decay_type", "decay_at", "cooldown_share", "momentum", "beta2", "adam_eps"),
    *("weight_decay", "l2_penalty", "grad_norm_clip"),
)


@register_task("multitask")
class Multitask(Task):
    """Its config has each task's under `tasks.NAME`, and `tasks.NAME.recipe` adds one."""

    class Config(TrainerConfig):
        batch: Count | None = None  # Each task's own is a multiple of it. None: the largest such.
        shared: Several[str] = ("decoder",)  # Globs of the parts that all tasks share.
        # Those that the tasks share which read the same kind of input.
        shared_by_input: Several[str] = (
            "backbone",
            "map_norm",
            "projection",
            "encoder",
            "embedding",
        )

    has_members = True

    def read_inputs(self, *, planning: bool) -> None:
        self._check_given()
        self.tasks: dict[str, Any] = {}
        for name, own in self.config[MEMBERS].items():
            log.info(f"The task {name}:")
            own.update({field: self.config[field] for field in _OF_THE_RUN})
            saved = self.saved and self.saved[members.KEY][name]["meaning"]
            self.tasks[name] = create_task(own, saved, planning=planning)
            derive_schedule(own)
            set_unset(own, batch_eval=own.batch)
        self._derive_batch()
        self._shapes = {
            k: jax.eval_shape(functools.partial(_fresh, x), jax.random.key(0))
            for k, x in self.tasks.items()
        }
        kinds = {
            k: getattr(getattr(x, "input_format", None), "kind", "text")
            for k, x in self.tasks.items()
        }
        self._placed = place(self._shapes, kinds, self.config.shared, self.config.shared_by_input)
        for name, placed in self._placed.items():
            parts = [x for home, own in placed.homes().items() if home != name for x in own]
            log.info(f"The task {name} shares: {a_few(parts, 8) or 'nothing'}.")
        self.seen = sum(task.seen for task in self.tasks.values())

    def init(self, key: jax.Array) -> Variables:
        leaves: dict[str, Any] = {}
        for number, (name, task) in enumerate(self.tasks.items()):
            own = named_leaves(_fresh(task, jax.random.fold_in(key, number)))
            leaves = self._placed[name].put(own) | leaves
        return unflatten_dict(leaves, sep="/")

    def pretrained(self) -> Arrays:
        """A shared part starts from the task whose `init` has the most of what is shared."""
        each = {name: self._placed[name].put(x.pretrained()) for name, x in self.tasks.items()}
        counts = {k: sum(x.split("/")[1] != k for x in own) for k, own in each.items()}
        arrays: Arrays = {}
        for name in sorted(each, key=lambda name: -counts[name]):
            if lost := [k for k, x in each[name].items() if k in arrays and (x != arrays[k]).any()]:
                parts = sorted({x.split("/")[2] for x in lost})
                log.warning(f"The {a_few(parts)} of {name} starts from another task's init.")
            arrays = each[name] | arrays
        return arrays

    def warm_start(self) -> Callable[[Variables, Mesh], Arrays] | None:
        starts = {name: own for name, task in self.tasks.items() if (own := task.warm_start())}

        def start(variables: Variables, mesh: Mesh) -> Arrays:
            each = (
                self._placed[k].put(x(self._placed[k].take(variables), mesh))
                for k, x in starts.items()
            )
            return {name: array for own in each for name, array in own.items()}

        return start if starts else None

    def batches(self) -> grain.MapDataset[Batch]:
        """A row of the run's batch holds one or several of each task's."""
        streams = {name: task.batches() for name, task in self.tasks.items()}

        def batch(step: int) -> Batch:
            return {name: self._folded(name, own[step]) for name, own in streams.items()}

        return grain.MapDataset.range(min(map(len, streams.values()))).map(batch)

    def largest_batch(self) -> Batch:
        def one(name: str, batch: Batch) -> Batch:
            return jax.tree.map(lambda x: x[:1, None].repeat(self._rows(name), 1), batch)

        return {name: one(name, task.largest_batch()) for name, task in self.tasks.items()}

    def prepare(self, batch: Batch, key: jax.Array) -> Batch:
        return {
            name: self._folded(
                name, task.prepare(_unfolded(batch[name]), jax.random.fold_in(key, n))
            )
            for n, (name, task) in enumerate(self.tasks.items())
        }

    def objectives(self) -> Mapping[str, Objective]:
        """Each has its own optimizer, so none moves a parameter that its loss does not reach."""
        found = {}
        for name, task in self.tasks.items():
            for part, objective in (own := task.objectives()).items():
                found[f"{name}_{part}" if len(own) > 1 else name] = self._objective(name, objective)
        return found

    def after_step(self, variables: Variables, step: jax.Array) -> Variables:
        for name, task in self.tasks.items():
            moved = task.after_step(self._placed[name].take(variables), step)
            variables = replace_leaves(variables, self._placed[name].put(named_leaves(moved)))
        return variables

    def check_progress(self, step: int, means: Mapping[str, float]) -> None:
        for name, task in self.tasks.items():
            own = {k.partition("/")[2]: x for k, x in means.items() if k.startswith(f"{name}/")}
            task.check_progress(step, own)

    def evaluators(self) -> list[Any]:
        def evaluate(name: str, own: Any, variables: Variables, mesh: Mesh) -> dict[str, Any]:
            scores = own(self._placed[name].take(variables), mesh)
            return {f"{name}/{metric}": value for metric, value in scores.items()}

        return [
            functools.partial(evaluate, k, own)
            for k, x in self.tasks.items()
            for own in x.evaluators()
        ]

    def metadata(self) -> dict[str, Any]:
        each = {
            k: dict(meaning=x.metadata(), homes=self._placed[k].homes())
            for k, x in self.tasks.items()
        }
        return Description("multitask", {}, task="multitask", extras={members.KEY: each}).to_json()

    def _check_given(self) -> None:
        config, usual = self.config, self.Config.declared()
        if len(tasks := config.get(MEMBERS, {})) < 2:
            raise UserError(
                "This needs at least two tasks. Add each as in --config.tasks.cells.recipe=detect "
                "--config.tasks.cells.dataset=FOLDER --config.tasks.cells.init=SOURCE."
            )
        if config.total_steps is None:
            raise UserError(
                "The tasks' data differ in size, so give the length as --config.total_steps."
            )
        ignored = (*_OF_A_TASK, "warmup_share", "frozen", "freeze_batch_norm", "epochs")
        for field in (x for x in ignored if config[x] != usual[x][1] and not self.saved):
            raise UserError(
                f"Each task has its own {field}. Set it as tasks.{next(iter(tasks))}.{field}."
            )
        for name, own in tasks.items():
            if name.startswith(SHARED):
                raise UserError(f"A task's name must not start with {SHARED!r}, as {name!r} does.")
            if own.lora.rank or self.config.lora.rank:
                raise UserError("A run on several tasks cannot use LoRA. Leave lora.rank unset.")
            if own.sam.rho or own.ema_decay:
                raise UserError(f"The task {name} sets sam or ema_decay. Only the whole run can.")

    def _derive_batch(self) -> None:
        sizes = {name: task.config.batch for name, task in self.tasks.items()}
        set_unset(self.config, batch=math.gcd(*sizes.values()))
        if odd := [name for name, size in sizes.items() if size % self.config.batch]:
            raise UserError(
                f"tasks.{odd[0]}.batch must be a multiple of batch ({self.config.batch})."
            )

    def _rows(self, name: str) -> int:
        return self.tasks[name].config.batch // self.config.batch

    def _folded(self, name: str, batch: Batch) -> Batch:
        return jax.tree.map(lambda x: x.reshape(-1, self._rows(name), *x.shape[1:]), batch)

    def _objective(self, name: str, own: Objective) -> Objective:
        task, placed = self.tasks[name], self._placed[name]
        params = named_leaves(self._shapes[name]["params"])
        roles = task.roles().among(params)
        trained = freezing.trainable_names(params, task.config.frozen or (), roles)
        frozen = freezing.Frozen(params, trained, task.config.freeze_batch_norm)

        def loss(variables: Variables, batch: Batch, key: jax.Array, step: jax.Array) -> Loss:
            more = {"step": step} if "step" in inspect.signature(own.loss).parameters else {}
            with frozen.using_stored_statistics():
                found = own.loss(
                    mine := placed.take(variables), _unfolded(batch[name]), key, **more
                )
            sown = {k: x for k, x in found.collections.items() if k in SOWN}
            state = {k: x for k, x in found.collections.items() if k not in SOWN}
            moved = placed.put(named_leaves(frozen.undo_updates(mine, state)))
            whole = replace_leaves({k: variables[k] for k in state if k in variables}, moved)
            return dataclasses.replace(found, collections=whole | sown)

        chosen = select(params, checked("params", own.params, Several[str]), "Objective.params")
        names = [placed.places[f"params/{x}"].partition("/")[2] for x in chosen & {*trained}]
        every = {
            x.partition("/")[2]
            for each in self._placed.values()
            for x in each.places.values()
            if x.startswith("params/")
        }
        settings = {field: task.config[field] for field in _OF_A_TASK} | dict(own.optimizer)
        changes: Any = dict(params=whole_modules(names, every), roles=placed.roles(roles))
        return dataclasses.replace(own, loss=loss, optimizer=settings, **changes)


def _fresh(task: Task, key: jax.Array) -> Variables:
    return {name: tree for name, tree in task.init(key).items() if name not in SOWN}


def _unfolded(batch: Batch) -> Batch:
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch)
