"""Tells what a run will cost on TPUs or GPUs that are not there."""

from vit_jax.training.planning.advice import plan_run
from vit_jax.training.planning.cards import CARDS, Cards
from vit_jax.training.planning.slices import Slice
from vit_jax.training.planning.target import Target

__all__ = ["find_target", "plan_run"]


def find_target(name: str) -> Target:
    return Cards.named(name) if name.lower().rpartition("-")[0] in CARDS else Slice.named(name)
