"""The one check that keeps a score honest: nothing is scored that the model was trained on."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from vit_jax.core.errors import UserError
from vit_jax.core.log import log
from vit_jax.data.manifest import Divisible
from vit_jax.data.memory import Memory

T = TypeVar("T", bound=Divisible)

HOLDOUT = "holdout"


@dataclasses.dataclass(frozen=True)
class Past:
    """What is known before a launch of what the model was trained on.

    Attributes:
      memory: of the checkpoint on a resume, or else of `init`. None for a run of 0.1.0.
      fingerprint: of the data at the checkpoint, on a resume.
    """

    memory: Memory | None
    fingerprint: str | None = None

    @classmethod
    def of(cls, saved: Mapping[str, Any] | None, init: Memory | None) -> "Past":
        if saved:
            return cls(Memory.from_json(saved.get("memory")), saved["data_fingerprint"])
        return cls(dataclasses.replace(init or Memory(), is_partial=False))

    def memory_for(self, fingerprint: str) -> Memory | None:
        """To hold out by. On the same data as before, exactly the same is held out."""
        if self.memory is None or fingerprint != self.fingerprint:
            return self.memory
        return dataclasses.replace(self.memory, is_partial=True)


@dataclasses.dataclass(frozen=True)
class Checked(Generic[T]):
    """
    Attributes:
      scored: the examples to evaluate on.
      seen: how many of the split were trained on.
      memory, fingerprint: for the run's checkpoints.
    """

    scored: T
    seen: int
    memory: Memory | None
    fingerprint: str


def check_run(
    train: T, held_out: T, past: Past, fingerprint: str, config: Any, *, is_holdout: bool
) -> Checked[T]:
    """`fingerprint` is the data's now. `config` has its `dataset` and the names of its splits."""
    split, has_changed = config.eval_split, past.fingerprint not in (None, fingerprint)
    if has_changed:
        log.info(f"{config.dataset} has changed since the checkpoint. The run goes on with it.")
    memory = (past.memory or Memory()) | train.remembered()
    scored = held_out.apart_from(train, memory).unseen(memory)
    seen = len(held_out) - len(scored)
    if past.memory is None and has_changed and is_holdout:
        log.warning("This run did not record what it was trained on, so its holdout is not scored.")
        scored = held_out.unseen(held_out.remembered())
    elif split == (config.train_split or "train") or split == "all":
        scored = held_out  # The score on the training data was asked for by name.
    elif seen:
        log.info(
            f"{seen:,} of the {len(held_out):,} examples of {split!r} are also trained on, and are "
            "left out of the score."
        )
    if past.memory is None:  # It stays a run of 0.1.0, on the split that it began with.
        return Checked(scored, seen, None, past.fingerprint or fingerprint)
    held = scored.remembered().as_held() if is_holdout else Memory()
    return Checked(scored, seen, memory | held, fingerprint)


def check_evaluation(
    examples: T, memory: Memory | None, where: str, *, include_seen: bool, train: T | None = None
) -> tuple[T, int | None]:
    """The examples to score, and how many the model was trained on, if that is known.

    `train` is the data's training split, where that tells which groups were trained on.
    """
    if not len(examples):
        raise UserError(f"There is no example in {where}.")
    if memory is None:
        return examples, None
    unseen = examples.unseen(memory)
    unseen = unseen if train is None else unseen.apart_from(train, memory)
    seen = len(examples) - len(unseen)
    if not (len(unseen) or include_seen):
        raise UserError(
            f"The model was trained on every example in {where}, so that can give no honest score. "
            "Name other data, or to score these all the same, add --include-seen (in Python: "
            "include_seen=True)."
        )
    if seen:
        fate = "They are scored too" if include_seen else "They are left out"
        log.info(f"The model was trained on {seen:,} of the {len(examples):,} examples. {fate}.")
    return examples if include_seen else unseen, seen if seen or not memory.is_partial else None


def recovered(whole: T, *, was_held_out: bool) -> Memory:
    """For a model of 0.1.0, whose fingerprint shows that `whole` is the data of its run."""
    train, held = whole.hold_out(None) if was_held_out else (whole, None)
    memory = train.remembered() | (held.remembered().as_held() if held is not None else Memory())
    return dataclasses.replace(memory, is_partial=True)


def holdout_of(whole: T, memory: Memory | None) -> T:
    """The holdout to evaluate a model on. If it has none, all of `whole`, which is then refused."""
    held = whole.hold_out(memory or Memory())[1]
    return held if len(held) or memory is None or len(whole.unseen(memory)) else whole
