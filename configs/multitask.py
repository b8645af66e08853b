"""Several tasks at once, whose models share parts. `tasks.NAME.recipe` adds a task."""

import importlib

from ml_collections import ConfigDict

from vit_jax.core.errors import check_choice
from vit_jax.tasks.multitask.task import Multitask

_UNIT = dict(
    boxes=("detect", "own_data", "detr"),
    images=("finetune", "own_data", "unit"),
    texts=("bert", "classify", "bert_unit"),
)


def own_tasks() -> ConfigDict:
    """Train the tasks in `tasks` together, for `total_steps` steps of each."""
    config = Multitask.default_config()
    config.accum_steps = None
    return config


def unit() -> ConfigDict:
    """UniT: one decoder for `boxes`, `images` and `texts`, each with its `dataset` and `init`.

    Hu and Singh (2021). `boxes` and `images` start from a DETR, and `texts` from a BERT.
    """
    config, tasks = own_tasks(), {}
    for name, (module, recipe, model) in _UNIT.items():
        tasks[name] = getattr(importlib.import_module(f"vit_jax.configs.{module}"), recipe)()
        tasks[name].model.name = model
    tasks["images"].update(
        resolution=224, probe=False, base_lr=8e-6, head_lr_scale=5.0, layer_decay=1.0
    )
    tasks["texts"].length_buckets = 1  # Each would compile the other tasks' steps anew.
    config.update(tasks=ConfigDict(tasks), total_steps=2000)
    return config


RECIPES = {"": own_tasks, "unit": unit}


def get_config(recipe: str = "") -> ConfigDict:
    check_choice("recipe", recipe, RECIPES)
    return RECIPES[recipe]().lock()
