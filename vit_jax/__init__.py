"""Vision Transformers in JAX and Flax.

The names in `__all__` are the public API; every other name may change between releases.
"""

from typing import TYPE_CHECKING

from vit_jax import lazy
from vit_jax.core.errors import TrainingDiverged, UserError

if TYPE_CHECKING:
    from vit_jax import analysis
    from vit_jax.config_files import load_config
    from vit_jax.data.loader import training_batches
    from vit_jax.launch import plan, train
    from vit_jax.models import create_model, list_models, register_model
    from vit_jax.tasks.evaluating import evaluate
    from vit_jax.tasks.segmentation.prediction import segment
    from vit_jax.tasks.soups import soup
    from vit_jax.training.checkpoints import read_variables
    from vit_jax.training.config import trainer_config
    from vit_jax.training.evaluation import Evaluator
    from vit_jax.training.metrics import Mean
    from vit_jax.training.optim.sam import sam
    from vit_jax.training.task import Loss, Task, register_task
    from vit_jax.weights import Pretrained, load
    from vit_jax.weights.exporting import export

__version__ = "0.1.0"

__all__ = [
    "Evaluator",
    "Loss",
    "Mean",
    "Pretrained",
    "Task",
    "TrainingDiverged",
    "UserError",
    "analysis",
    "create_model",
    "evaluate",
    "export",
    "list_models",
    "load",
    "load_config",
    "plan",
    "read_variables",
    "register_model",
    "register_task",
    "sam",
    "segment",
    "soup",
    "train",
    "trainer_config",
    "training_batches",
]

_HOMES = {
    ".analysis": (),
    ".config_files": ("load_config",),
    ".data.loader": ("training_batches",),
    ".launch": ("plan", "train"),
    ".models": ("create_model", "list_models", "register_model"),
    ".tasks.evaluating": ("evaluate",),
    ".tasks.segmentation.prediction": ("segment",),
    ".tasks.soups": ("soup",),
    ".training.checkpoints": ("read_variables",),
    ".training.config": ("trainer_config",),
    ".training.evaluation": ("Evaluator",),
    ".training.metrics": ("Mean",),
    ".training.optim.sam": ("sam",),
    ".training.task": ("Loss", "Task", "register_task"),
    ".weights": ("Pretrained", "load"),
    ".weights.exporting": ("export",),
}
__getattr__, __dir__ = lazy.exports(__name__, _HOMES)
