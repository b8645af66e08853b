"""The report on a classifier of any kind of input."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vit_jax.core.intervals import wilson_interval
from vit_jax.io.page import Page
from vit_jax.tasks.common.findings import MOST_SHOWN, Findings

_LARGEST_TABLE, _MOST_PAIRS, _BINS = 30, 25, 10


class Inputs(NamedTuple):
    """By an example's place: the columns that identify it, and its picture as a JPEG, if any."""

    columns: Callable[[int], Mapping[str, Any]]
    picture: Callable[[int], bytes | None] = lambda _: None


def add_classes(
    findings: Findings,
    names: Sequence[str],
    inputs: Inputs,
    labels: np.ndarray,
    guesses: np.ndarray,
    confidence: np.ndarray,
) -> None:
    """The arrays are [N]. `confidence` is the probability of each guess."""
    right, page = (labels == guesses) & np.isfinite(confidence), findings.page
    for n, (label, guess) in enumerate(zip(labels, guesses, strict=True)):
        verdict = dict(label=names[label], prediction=names[guess], correct=int(right[n]))
        findings.rows.append({**inputs.columns(n), **verdict, "probability": float(confidence[n])})

    def caption(n: int) -> list[str]:
        return [
            f"Labelled {names[labels[n]]}",
            f"Predicted {names[guesses[n]]}, {confidence[n]:.0%}",
        ]

    _add_mistakes(page, inputs, np.flatnonzero(~right), confidence, caption)
    pairs = collections.Counter(zip(labels.tolist(), guesses.tolist(), strict=True))
    add_confusion(page, names, pairs, "examples")
    _add_by_class(page, names, labels, guesses, right)
    _add_calibration(page, confidence, right)


def add_tags(
    findings: Findings,
    names: Sequence[str],
    inputs: Inputs,
    labels: np.ndarray,
    chances: np.ndarray,
) -> None:
    """For several labels an example. The arrays are [N, classes]."""
    from sklearn.metrics import average_precision_score

    labels, page = labels.astype(bool), findings.page
    said, chances = chances > 0.5, np.nan_to_num(chances)

    def listed(mask: np.ndarray) -> str:
        return "; ".join(names[each] for each in np.flatnonzero(mask).tolist())

    wrong = (labels != said).any(1)
    for n in range(len(labels)):
        verdict = dict(label=listed(labels[n]), prediction=listed(said[n]))
        findings.rows.append({**inputs.columns(n), **verdict, "correct": int(not wrong[n])})

    def caption(n: int) -> list[str]:
        truth, guess = (listed(each[n]) or "nothing" for each in (labels, said))
        return [f"Labelled {truth}", f"Predicted {guess}"]

    _add_mistakes(page, inputs, np.flatnonzero(wrong), abs(chances - labels).max(1), caption)
    present = np.flatnonzero(labels.any(0)).tolist()
    scores = sorted((average_precision_score(labels[:, c], chances[:, c]), c) for c in present)
    page.heading("Scores by class")
    page.text("The weakest come first. A class counts as predicted above a probability of 50%.")
    rows = ([names[c], labels[:, c].sum(), said[:, c].sum(), f"{x:.1%}"] for x, c in scores)
    page.table(["Class", "Labelled", "Predicted", "Average precision"], rows)


def add_confusion(
    page: Page, names: Sequence[str], pairs: Mapping[tuple[int, int], int], unit: str
) -> None:
    """`pairs` counts each (label, prediction) that occurs."""
    page.heading("Confusion matrix")
    used = sorted({each for pair in pairs for each in pair})
    totals = collections.Counter[int]()
    for (label, _), count in pairs.items():
        totals[label] += count
    if len(used) <= _LARGEST_TABLE:
        page.text(f"Each row counts the {unit} of one label, by the class that was predicted.")
        counts = [[pairs.get((label, guess), 0) for guess in used] for label in used]
        shades = [[0.7 * x / max(sum(row), 1) for x in row] for row in counts]
        short = all(len(names[each]) * len(used) <= 100 for each in used)
        titles = [names[x] if short else f"{n}. {names[x]}" for n, x in enumerate(used, 1)]
        rows = ([x, *(f"{n:,}" for n in row)] for x, row in zip(titles, counts, strict=True))
        page.table(["Label", *(titles if short else range(1, len(used) + 1))], rows, shades=shades)
        return
    from vit_jax.core.figures import as_png, new_figure

    page.text(f"A dot is darker for a greater share of its label's {unit}.")
    axes = (figure := new_figure(7.5, 6.5)).subplots()
    shares = sorted(
        (count / totals[label], guess, label) for (label, guess), count in pairs.items()
    )
    share, x, y = zip(*shares, strict=True)
    size = max(380 / (used[-1] - used[0] + 1), 2.5) ** 2
    dots = axes.scatter(
        x, y, size, share, marker="s", cmap="Blues", vmin=-0.4, vmax=1, linewidths=0
    )
    axes.set(xlabel="index of the predicted class", ylabel="index of the label")
    axes.invert_yaxis()
    figure.colorbar(dots, shrink=0.7).ax.set_ylim(0, 1)
    page.chart(as_png(figure), "Confusion matrix")
    errors = [(count, *pair) for pair, count in pairs.items() if pair[0] != pair[1]]
    if worst := sorted(errors, key=lambda each: -each[0])[:_MOST_PAIRS]:
        page.text("These are confused most often:")
        lines = ([names[a], names[b], f"{n:,}", f"{n / totals[a]:.0%}"] for n, a, b in worst)
        page.table(["Label", "Predicted", unit.capitalize(), "Of the label"], lines, words=2)


def calibration(confidence: np.ndarray, right: np.ndarray) -> tuple[float, list[Any]]:
    """The expected calibration error, and each bin's (number, size, confidence, accuracy)."""
    confidence = np.nan_to_num(confidence)
    places = np.minimum((confidence * _BINS).astype(int), _BINS - 1)
    members = ((number, places == number) for number in np.unique(places))
    bins = [(n, int(x.sum()), confidence[x].mean(), right[x].mean()) for n, x in members]
    return float(sum(size * abs(sure - good) for _, size, sure, good in bins) / len(right)), bins


def _add_mistakes(
    page: Page,
    inputs: Inputs,
    wrong: np.ndarray,
    confidence: np.ndarray,
    caption: Callable[[int], list[str]],
) -> None:
    page.heading("The most confident mistakes")
    worst = wrong[np.argsort(-confidence[wrong], kind="stable")][:MOST_SHOWN].tolist()
    if not worst:
        return page.text("The model made no mistake.")
    which = "all" if len(worst) == len(wrong) else f"{len(worst)} of the"
    page.text(
        f"These are {which} {len(wrong):,} mistakes. Where the model is sure and the label "
        "disagrees, the label is often what is wrong."
    )
    if pictures := [x for x in map(inputs.picture, worst) if x]:
        for n, picture in zip(worst, pictures, strict=True):
            page.picture(picture, *caption(n), *inputs.columns(n).values())
    else:
        header = [*(name.capitalize() for name in inputs.columns(0)), "Label", "Prediction"]
        page.table(header, ([*inputs.columns(n).values(), *caption(n)] for n in worst), len(header))


def _add_by_class(
    page: Page, names: Sequence[str], labels: np.ndarray, guesses: np.ndarray, right: np.ndarray
) -> None:
    labelled, said, hits = (
        np.bincount(each, minlength=len(names)) for each in (labels, guesses, labels[right])
    )
    page.heading("Scores by class")
    page.text(
        "The weakest come first. Recall is the share of a class's examples that the model finds. "
        "Precision is the share of its predictions of that class that are right."
    )

    def row(n: int) -> list[Any]:
        interval = "{:.0%} to {:.0%}".format(*wilson_interval(int(hits[n]), int(labelled[n])))
        precision = f"{hits[n] / said[n]:.1%}" if said[n] else "never predicted"
        return [names[n], n, labelled[n], f"{hits[n] / labelled[n]:.1%}", interval, precision]

    order = sorted(np.flatnonzero(labelled).tolist(), key=lambda n: hits[n] / labelled[n])
    header = ["Class", "Index", "Examples", "Recall", "Its 95% interval", "Precision"]
    page.table(header, map(row, order))


def _add_calibration(page: Page, confidence: np.ndarray, right: np.ndarray) -> None:
    error, bins = calibration(confidence, right)
    page.heading("Calibration")
    page.text(
        "A calibrated model is right as often as its probabilities say. Here the two differ by "
        f"{100 * error:.1f} points on average, which is the expected calibration error."
    )
    rows = (
        [f"{n / _BINS:.0%} to {(n + 1) / _BINS:.0%}", size, f"{sure:.1%}", f"{good:.1%}"]
        for n, size, sure, good in bins
    )
    page.table(["Probability of the prediction", "Examples", "Its mean", "Right"], rows)
