"""Derives the batch, the length and the rate of a run whose recipe leaves them open."""

import math
from collections.abc import Callable

from ml_collections import ConfigDict

from vit_jax import hardware
from vit_jax.log import log
from vit_jax.machine import usable_cores
from vit_jax.training.config import set_unset
from vit_jax.weights.adapt import computing_options
from vit_jax.weights.stored import Description

# Google's fine-tuning recipe.
_FULL_BATCH, _FULL_RATE = 512, 0.03

LOOP_OPTIONS = {"scan": 12, "remat": 24}  # Left open, each is on beyond so many blocks.

_CPU_BATCH = 8
_CPU_MOST_EPOCHS = 10
_CPU_LEAST_PER_CLASS = 48
# Forward multiply-adds to spend for each core: about 20 minutes of training at 45 GFLOP/s a core.
# A constant and not a timing, so that the same command gives the same run.
_CPU_MACS_PER_CORE = 8e12
_CPU_MASK_MACS_PER_CORE = 10e12
_CPU_CLIP_MACS_PER_CORE = 8e12
_CPU_CLIP_PATCHES = 6  # Along a side.


def derive(config: ConfigDict, count_macs: Callable[[], int]) -> None:
    """Fills in `batch`, `base_lr` and, without `epochs`, `total_steps`."""
    devices = hardware.devices()
    on_cpu = devices[0].platform == "cpu"
    set_unset(config, batch=choose_batch(config.train_size, len(devices), on_cpu))
    set_unset(config, base_lr=_FULL_RATE * math.sqrt(config.batch / _FULL_BATCH))
    if config.total_steps is not None or config.epochs is not None:
        return
    if not on_cpu:
        config.total_steps = accelerator_steps(config.train_size)
        return
    examples = cpu_examples(config.train_size, config.num_classes, count_macs(), usable_cores())
    config.total_steps = math.ceil(examples / config.batch)
    if examples < _CPU_MOST_EPOCHS * config.train_size:
        log.info(
            f"To suit a CPU, the run is kept to {examples / config.train_size:.2g} passes over the "
            "data. Set --config.epochs for more."
        )


def crop_side() -> int:
    """For segmentation."""
    return 224 if hardware.platform() == "cpu" else 512


def depth_share() -> float:
    """Of a ViT's blocks, for segmentation. A short run gains more from steps than from the last."""
    return 2 / 3 if hardware.platform() == "cpu" else 1.0


def derive_for_masks(config: ConfigDict, count_macs: Callable[[], int]) -> None:
    """Fills in `batch` and, without `epochs`, `total_steps`."""
    devices, on_cpu = len(hardware.devices()), hardware.platform() == "cpu"
    set_unset(config, batch=math.ceil((4 if on_cpu else 16) / devices) * devices)
    if config.total_steps is not None or config.epochs is not None:
        return
    crops = min(max(100 * config.train_size, 16_000), 640_000)
    if on_cpu:
        macs = _CPU_MASK_MACS_PER_CORE * usable_cores()
        crops = min(int(macs / count_macs()), 40 * config.train_size)
        log.info(
            f"To suit a CPU, the run is kept to {crops:,} crops. Set --config.epochs for more."
        )
    config.total_steps = max(math.ceil(crops / config.batch), 1)


def clip_size(init: Description) -> tuple[int, int]:
    """For clips on an image model."""
    if hardware.platform() != "cpu":
        return init.picture.resolution
    most = _CPU_CLIP_PATCHES * computing_options(init).get("patch_size", 16)
    height, width = init.picture.resolution
    return min(height, most), min(width, most)


def clip_views() -> str:
    return "1x1" if hardware.platform() == "cpu" else "4x3"


def derive_for_clips(config: ConfigDict, count_macs: Callable[[], int]) -> None:
    """Fills in `batch` and, without `epochs`, `total_steps`."""
    devices, on_cpu = len(hardware.devices()), hardware.platform() == "cpu"
    set_unset(config, batch=math.ceil((4 if on_cpu else 16) / devices) * devices)
    if config.total_steps is not None or config.epochs is not None:
        return
    clips = min(max(15 * config.train_size, 8_000), 50 * config.train_size)
    if on_cpu:
        clips = min(int(_CPU_CLIP_MACS_PER_CORE * usable_cores() / count_macs()), clips)
        log.info(
            f"To suit a CPU, the run is kept to {clips:,} clips. Set --config.epochs for more."
        )
    config.total_steps = max(math.ceil(clips / config.batch), 1)


def derive_loops(model: ConfigDict) -> None:
    """Fills in `scan` and `remat`. Unrolled blocks run fastest, but many take long to compile."""
    for option, most_blocks in LOOP_OPTIONS.items():
        if option in model and model[option] is None:
            model[option] = model.get("depth", 0) > most_blocks


def choose_batch(train_size: int, devices: int, on_cpu: bool) -> int:
    """A power of two that leaves an epoch 16 steps, rounded up to a multiple of the devices."""
    suited = min(max(2 ** int(math.log2(max(train_size / 16, 1))), _CPU_BATCH), _FULL_BATCH)
    return math.ceil((_CPU_BATCH if on_cpu else suited) / devices) * devices


def accelerator_steps(train_size: int) -> int:
    """The BiT paper's rule, which gives Google's ViT schedules for CIFAR and ImageNet."""
    return 500 if train_size < 20_000 else 10_000 if train_size < 500_000 else 20_000


def cpu_examples(train_size: int, classes: int, macs: int, cores: int) -> int:
    """As many as the budget pays for, but enough to show each class, and at most ten epochs."""
    affordable = int(_CPU_MACS_PER_CORE * cores / max(macs, 1))
    least = min(_CPU_LEAST_PER_CLASS * classes, train_size)
    return min(max(affordable, least), _CPU_MOST_EPOCHS * train_size)
