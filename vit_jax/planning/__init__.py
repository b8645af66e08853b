"""Compiles a run's step for a TPU slice that is not there, and reads off what it will cost."""

from vit_jax.planning.advice import plan_run

__all__ = ["plan_run"]
