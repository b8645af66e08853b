"""Derives the batch and the length of a run whose recipe leaves them open."""

import functools
import math
from collections.abc import Callable

from ml_collections import ConfigDict

from vit_jax.core.log import log
from vit_jax.core.machine import usable_cores
from vit_jax.runtime import hardware
from vit_jax.training.config import set_unset
from vit_jax.weights.adapt import computing_options
from vit_jax.weights.stored import Description

_FULL_BATCH = 512  # Of Google's fine-tuning recipe.

LOOP_OPTIONS = {"scan": 12, "remat": 24}  # Left open, each is on beyond so many blocks.

_MOST_PROBE_EXAMPLES = 100_000  # Their features are held in each host's memory.
_LEAST_PROBE_PER_CLASS = 20
_EVALUATING_SHARE = 0.1  # Of the time that training takes.
_FEWEST_EVALUATIONS, _MOST_EVALUATIONS = 2, 10
_PASSES_PER_STEP = 3  # Training on an example costs as much as so many forward passes.

_CPU_BATCH = 8
_CPU_CHEAP_MACS = 6.5e9  # Of an example. At a quarter of this, the batch doubles, and so on.
_CPU_MOST_EPOCHS = 10
_CPU_LEAST_PER_CLASS = 16
_CPU_LEAST_EVALUATED = 500
# Multiply-adds to spend for each core: about 20 minutes at 45 GFLOP/s a core. A constant and not a
# timing, so that the same command gives the same run.
_CPU_MACS_PER_CORE = 27e12
# These count the forward passes of training alone.
_CPU_MASK_MACS_PER_CORE = 10e12
_CPU_CLIP_MACS_PER_CORE = 8e12
_CPU_CLIP_PATCHES = 6  # Along a side.


def derive(config: ConfigDict, count_macs: Callable[[], int], held_out: int) -> None:
    """Fills in `batch` and, without `epochs`, `total_steps`."""
    on_cpu, macs = hardware.platform() == "cpu", functools.cache(count_macs)
    if config.batch is None:
        devices = len(hardware.devices())
        config.batch = choose_batch(config.train_size, devices, macs() if on_cpu else None)
    if config.total_steps is not None or config.epochs is not None:
        return
    if not on_cpu:
        config.total_steps = accelerator_steps(config.train_size)
        return
    passes = int(_CPU_MACS_PER_CORE * usable_cores() / max(macs(), 1))
    probing = derive_probe(config, passes // 2) if config.probe else 0
    if config.use_best:
        set_unset(config, eval_examples=min(max(passes // 20, _CPU_LEAST_EVALUATED), held_out))
    evaluations = 1 + _FEWEST_EVALUATIONS if config.use_best else 1
    left = passes - probing - evaluations * min(config.eval_examples or held_out, held_out)
    affordable = max(left, passes // 4) // _PASSES_PER_STEP
    examples = cpu_examples(config.train_size, config.num_classes, affordable)
    config.total_steps = math.ceil(examples / config.batch)
    if examples < _CPU_MOST_EPOCHS * config.train_size:
        log.info(
            f"To suit a CPU, the run is kept to {examples / config.train_size:.2g} passes over the "
            "data. Set --config.epochs for more."
        )


def derive_probe(config: ConfigDict, most: int = _MOST_PROBE_EXAMPLES) -> int:
    """Fills in `probe_examples`, and gives how many that makes."""
    wanted = max(most, _LEAST_PROBE_PER_CLASS * config.num_classes)
    set_unset(config, probe_examples=min(wanted, _MOST_PROBE_EXAMPLES, config.train_size))
    return min(config.probe_examples, config.train_size)


def derive_evaluations(config: ConfigDict, held_out: int) -> None:
    """Fills in `eval_every`, for a run that chooses among its steps."""
    passes = _PASSES_PER_STEP * config.total_steps * config.batch
    affordable = int(_EVALUATING_SHARE * passes / held_out)
    count = min(max(affordable, _FEWEST_EVALUATIONS), _MOST_EVALUATIONS)
    set_unset(config, eval_every=max(math.ceil(config.total_steps / count), 1))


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


def choose_batch(train_size: int, devices: int, cpu_macs: int | None) -> int:
    """A power of two that leaves an epoch 16 steps, rounded up to a multiple of the devices.

    `cpu_macs` is the cost of an example, if the run is on a CPU.
    """
    affordable = _CPU_BATCH * math.sqrt(_CPU_CHEAP_MACS / cpu_macs) if cpu_macs else _FULL_BATCH
    most = min(train_size / 16, affordable, _FULL_BATCH)
    return math.ceil(2 ** int(math.log2(max(most, _CPU_BATCH))) / devices) * devices


def accelerator_steps(train_size: int) -> int:
    """The BiT paper's rule, which gives Google's ViT schedules for CIFAR and ImageNet."""
    return 500 if train_size < 20_000 else 10_000 if train_size < 500_000 else 20_000


def cpu_examples(train_size: int, classes: int, affordable: int) -> int:
    """As many as are `affordable`, but enough to show each class, and at most ten epochs."""
    least = min(_CPU_LEAST_PER_CLASS * classes, train_size)
    return min(max(affordable, least), _CPU_MOST_EPOCHS * train_size)
