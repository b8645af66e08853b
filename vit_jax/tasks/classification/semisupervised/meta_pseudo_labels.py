"""Meta Pseudo Labels (Pham et al., 2021): the teacher learns which labels help its student.

Each step, the student learns the teacher's labels. How much that lowers its loss on the true labels
is the teacher's reward for having drawn them.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from vit_jax.core.fields import Amount, PositiveShare, Rate, Share
from vit_jax.core.trees import Variables
from vit_jax.data.image.augment import Augmentation
from vit_jax.data.loader import Batch
from vit_jax.layers.roles import Roles
from vit_jax.models.common.inheriting import scoped
from vit_jax.tasks.classification.distillation import Teacher
from vit_jax.tasks.classification.semisupervised.task import SemiSupervised, flat, side_by_side
from vit_jax.tasks.common import losses
from vit_jax.tasks.common.images import ImageTask
from vit_jax.training.metrics import Mean
from vit_jax.training.task import Loss, Objective, register_task
from vit_jax.weights.description import TEACHER

FEEDBACK = (
    "feedback"  # The collection of the student's loss `before` its step, and the `usual` gain.
)
_USUAL_DECAY = 0.99
_cross_entropy = optax.softmax_cross_entropy_with_integer_labels


@register_task("meta_pseudo_labels")
class MetaPseudoLabels(SemiSupervised):
    """The teacher is a module among the student's variables, which loading leaves out."""

    class Config(SemiSupervised.Config):
        teacher_lr_scale: Amount = 1.0  # The teacher's learning rate over the student's.
        # The weight of the teacher's loss for agreeing with itself on clean and noisy views (UDA).
        consistency: Amount = 1.0
        consistency_share: Share = 0.1  # The share of the run in which that weight rises from 0.
        confidence: Rate = 0.8  # That loss leaves out an image whose class is less sure.
        temperature: PositiveShare = 0.5  # Sharpens the teacher's labels, for both models.

    whole_batch = True  # The reward is for one step on all of it.
    teacher: Teacher

    def read_teacher(self) -> Teacher:
        """Without a source, it starts as the student does."""
        student, teacher = dict(self.first_arrays), super().read_teacher()
        own = {k.partition("/")[2]: x for k, x in self.first_arrays.items() if k not in student}
        own = own if teacher else {name: array.copy() for name, array in student.items()}
        self.first_arrays = student | scoped(own, f"{TEACHER}/")
        return teacher or self.teacher_like_student()

    def init(self, key: Array) -> Variables:
        student, teacher = ImageTask.init(self, key), self.teacher.fresh(jax.random.fold_in(key, 1))
        both = {name: student.get(name, {}) | {TEACHER: tree} for name, tree in teacher.items()}
        return student | both | {FEEDBACK: dict(before=jnp.zeros(()), usual=jnp.zeros(()))}

    def roles(self) -> Roles:
        return dataclasses.replace(super().roles(), backbones=(TEACHER, ""))

    def as_row(self, example: tuple[Any, Any], rng: np.random.Generator) -> Batch:
        """The labelled images judge the student, so they are only cropped, shifted and mirrored."""
        return {"input": self._mildly(example[0], self.preprocessing, rng), "label": example[1]}

    @functools.cached_property
    def _mildly(self) -> Augmentation:
        return dataclasses.replace(self.augment, randaugment_ops=0, color_jitter=0.0, erase=0.0)

    def prepare(self, batch: Batch, key: Array) -> Batch:
        """Both objectives draw the same labels, by this noise."""
        shape = *batch["clean"].shape[:2], self.description.num_classes
        return batch | {"noise": jax.random.gumbel(key, shape)}

    def objectives(self) -> Mapping[str, Objective]:
        rate = {"base_lr": self.config.teacher_lr_scale * self.config.base_lr}
        return dict(
            student=Objective(self.student_loss, [*self.abstract_variables["params"]], {}, True),
            teacher=Objective(self.teacher_loss, TEACHER, rate, True),
        )

    def student_loss(self, variables: Variables, batch: Batch, key: Array) -> Loss:
        student, teacher = _apart(variables)
        drawn = self._draw(teacher, batch)[1]
        images = self.preprocessing.normalize(flat(batch["noisy"]))
        logits, updated = self.apply(student, images, key=key)
        targets = losses.as_targets(drawn, logits.shape[-1], self.config.label_smoothing)
        before = jax.lax.stop_gradient(self._on_labels(student, batch))
        collections = updated | {k: variables[k] | x for k, x in updated.items() if k in variables}
        collections[FEEDBACK] = variables[FEEDBACK] | {"before": before}
        total = self.example_losses(jnp.float32(logits), targets).sum()
        return Loss(total, len(drawn), {"label_loss": Mean(before, 1.0)}, collections)

    def teacher_loss(self, variables: Variables, batch: Batch, key: Array, step: Array) -> Loss:
        (student, teacher), config, labels = _apart(variables), self.config, batch["label"]
        # Positive if the student's step has helped it. Then the drawn labels become likelier.
        gain = variables[FEEDBACK]["before"] - self._on_labels(student, batch)
        usual = variables[FEEDBACK]["usual"]
        clean, drawn = self._draw(teacher, batch)
        feedback = (gain - usual) * _cross_entropy(clean, drawn).mean()

        logits, updated = self._in_parts(
            self.teacher.training_pass, teacher, side_by_side(batch), key
        )
        logits = logits.reshape(len(labels), -1, logits.shape[-1])
        targets = losses.as_targets(labels, logits.shape[-1], config.label_smoothing)
        on_labels = self.example_losses(logits[:, 0], targets).mean()

        sharp = jax.nn.softmax(jax.lax.stop_gradient(clean))
        apart = self.example_losses(flat(logits[:, 1:]), sharp) * (
            sharp.max(-1) >= config.confidence
        )
        risen = jnp.minimum((step + 1) / max(config.consistency_share * config.total_steps, 1), 1)
        total = feedback + on_labels + config.consistency * risen * apart.mean()

        collections = {name: variables[name] | {TEACHER: tree} for name, tree in updated.items()}
        moved = usual + (1 - _USUAL_DECAY) * (gain - usual)
        collections[FEEDBACK] = variables[FEEDBACK] | {"usual": moved}
        right = losses.top_is_right(logits[:, 0], labels).mean()
        means = dict(gain=gain, label_loss=on_labels, consistency=apart.mean(), accuracy=right)
        return Loss(total, 1.0, {name: Mean(x, 1.0) for name, x in means.items()}, collections)

    def _draw(self, teacher: Variables, batch: Batch) -> tuple[Array, Array]:
        """The teacher's sharpened logits for the clean views, and a label drawn from each."""

        def run(variables: Variables, pixels: Array, _: Array) -> tuple[Array, Variables]:
            return self.teacher.logits(variables, pixels), {}

        logits = self._in_parts(run, teacher, flat(batch["clean"]), jax.random.key(0))[0]
        logits /= self.config.temperature
        return logits, (logits + flat(batch["noise"])).argmax(-1)

    def _in_parts(self, run: Any, variables: Variables, pixels: Array, key: Array) -> Any:
        has_state = bool(variables.keys() - {"params"})
        return self.in_parts(lambda *inputs: run(variables, *inputs), pixels, key, whole=has_state)

    def _on_labels(self, student: Variables, batch: Batch) -> Array:
        logits = self.model.apply(
            student, self.preprocessing.normalize(batch["input"]), train=False
        )
        return _cross_entropy(jnp.float32(logits), batch["label"]).mean()


def _apart(variables: Variables) -> tuple[Variables, Variables]:
    """The student's, and the teacher's."""
    shared = {name: tree for name, tree in variables.items() if name != FEEDBACK}
    student = {
        name: {k: x for k, x in tree.items() if k != TEACHER} for name, tree in shared.items()
    }
    teacher = {name: tree[TEACHER] for name, tree in shared.items() if TEACHER in tree}
    return {name: tree for name, tree in student.items() if tree}, teacher
