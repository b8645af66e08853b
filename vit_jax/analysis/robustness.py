"""Accuracy on images that are spoilt here, or on ImageNet-C (Hendrycks and Dietterich, 2019)."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from vit_jax.analysis import samples
from vit_jax.analysis.corruptions import CORRUPTIONS
from vit_jax.analysis.results import Result
from vit_jax.core import figures
from vit_jax.core.errors import UserError, check_choice
from vit_jax.data.loader import Batch
from vit_jax.data.media import is_hidden
from vit_jax.io.files import PathLike, any_path, folders_in, no_such_path
from vit_jax.runtime import hosts
from vit_jax.tasks.common.losses import top_is_right
from vit_jax.tasks.common.pretrained import Pretrained

_SEVERITIES = ("1", "2", "3", "4", "5")
# AlexNet's mean errors, as published with the data set. mCE is relative to them.
_ALEXNET = dict(
    gaussian_noise=0.886428,
    shot_noise=0.894468,
    impulse_noise=0.922640,
    defocus_blur=0.819880,
    glass_blur=0.826268,
    motion_blur=0.785948,
    zoom_blur=0.798360,
    snow=0.866816,
    frost=0.826572,
    fog=0.819324,
    brightness=0.564592,
    contrast=0.853204,
    elastic_transform=0.646056,
    pixelate=0.717840,
    jpeg_compression=0.606500,
)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Robustness(Result):
    """
    Attributes:
      count: the images behind each accuracy; the fewest, if they differ.
      clean: the accuracy on the images as they are. ImageNet-C has none.
      accuracy: for each corruption, at the severities 1 to 5; NaN where a folder is absent.
      mce: ImageNet-C's mean corruption error, if all 15 corruptions are there in full. Else None.
    """

    count: int
    clean: float | None
    accuracy: dict[str, np.ndarray]
    mce: float | None = None

    def summary(self) -> str:
        clean = "" if self.clean is None else f" ({self.clean:.1%} clean)"
        mce = "" if self.mce is None else f"; mCE {self.mce:.1%}"
        return f"mean accuracy {np.nanmean(list(self.accuracy.values())):.1%}{clean}{mce}"

    def plot(self) -> Figure:
        figure = figures.new_figure(7.5, 4.5, f"{self.model}: robustness, {self.count} images")
        axes, start = figure.subplots(), np.nan if self.clean is None else self.clean
        lines = [
            axes.plot(100 * np.array([start, *each]), "o-" if n < 10 else "s--")[0]
            for n, each in enumerate(self.accuracy.values())
        ]
        axes.set(xlabel="Severity", ylabel="Accuracy (%)", ylim=(-2, 102))
        axes.locator_params("x", integer=True)
        legend = figure.legend(lines, self.accuracy, loc="outside right center", fontsize=9)
        for text in legend.get_texts():
            text.set_parse_math(False)  # They may be the names of a user's folders.
        return figure


def robustness(
    net: Pretrained,
    examples: samples.Given,
    *,
    corruptions: Sequence[str] = tuple(CORRUPTIONS),
    count: int | None = 256,
    split: str | None = None,
    batch: int | None = None,
) -> Robustness:
    """Under "noise", "blur", "jpeg" and "permutation", which come after resizing and cropping."""
    samples.require_images(net, "Robustness")
    names = [corruptions] if isinstance(corruptions, str) else list(corruptions)
    for name in names or [""]:
        check_choice("corruption", name, CORRUPTIONS)
    sample = samples.labelled(net, examples, count, split, trained_on=False)
    clean, right = 0, {name: np.zeros(len(_SEVERITIES)) for name in names}
    batches = sample.batches(net, batch=batch, title="Corrupting")
    for index, each in enumerate(batches):
        views = each["views"][0]
        clean += _count_right(net, views, each)
        for name, counts in right.items():
            apply, levels = CORRUPTIONS[name]
            for severity, level in enumerate(levels):
                numbered = enumerate(views, index * len(views))
                spoilt = [apply(view, level, np.random.default_rng(n)) for n, view in numbered]
                counts[severity] += _count_right(net, np.stack(spoilt), each)
    accuracy = {name: counts / len(sample) for name, counts in right.items()}
    return Robustness(net.description.model, len(sample), clean / len(sample), accuracy)


def imagenet_c(
    net: Pretrained, folder: PathLike, *, count: int | None = None, batch: int | None = None
) -> Robustness:
    """On `CORRUPTION/SEVERITY/CLASS/*` folders, which may lie in groups such as `blur/`.

    Its images are cropped already, so they are only resized.
    """
    samples.require_images(net, "Robustness")
    if not (root := any_path(folder)).is_dir():
        raise no_such_path("folder", root)
    if not (found := _find_severities(root)):
        raise UserError(f"{root} has no folders like ImageNet-C's: gaussian_noise/1/n01440764/.")
    whole = dataclasses.replace(net.description.preprocessing, crop_fraction=0.0)
    net = dataclasses.replace(net, description=net.description.replace(preprocessing=whole))
    accuracy, counts = dict[str, np.ndarray](), []
    for (name, severity), path in hosts.progress(found.items(), "Corruptions"):
        sample = samples.labelled(net, path, count, "all", trained_on=False)
        batches = sample.batches(net, batch=batch)
        right = sum(_count_right(net, each["views"][0], each) for each in batches)
        accuracy.setdefault(name, np.full(len(_SEVERITIES), np.nan))[severity] = right / len(sample)
        counts.append(len(sample))
    errors = [1 - np.mean(accuracy.get(name, np.nan)) for name in _ALEXNET]
    mce = float(np.mean(np.divide(errors, list(_ALEXNET.values()))))
    mce_if_whole = mce if np.isfinite(mce) and len(net.labels) == 1000 else None
    return Robustness(net.description.model, min(counts), None, accuracy, mce_if_whole)


def _count_right(net: Pretrained, views: Any, batch: Batch) -> int:
    logits: Any = np.asarray(net(net.preprocess.normalize(views)))
    right = top_is_right(logits, batch["label"]) & ~np.isnan(logits).any(-1)
    return int(np.sum(right & batch["mask"]))


def _find_severities(folder: Path, depth: int = 2) -> dict[tuple[str, int], Path]:
    below = [each for each in folders_in(folder) if not is_hidden(each.name)]
    if numbered := [each for each in below if each.name in _SEVERITIES]:
        return {(folder.name, int(each.name) - 1): each for each in numbered}
    found: dict[tuple[str, int], Path] = {}
    for each in below if depth else ():
        for key, path in _find_severities(each, depth - 1).items():
            if found.setdefault(key, path) != path:
                raise UserError(f"{found[key]} and {path} are the same corruption. Keep one.")
    return found
