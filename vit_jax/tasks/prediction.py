"""Names what files show."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from vit_jax.core.errors import UserError
from vit_jax.data.loader import evaluation_batches, prefetch
from vit_jax.data.media import VIDEOS, Media
from vit_jax.data.unreadable import tolerating
from vit_jax.io.files import any_path
from vit_jax.weights import Pretrained

_BATCH = 8


def check_present(paths: Sequence[str]) -> None:
    """One that is missing among others is only another file that cannot be read."""
    if not any(any_path(path).exists() for path in paths):
        raise UserError(f"There is no file or folder {paths[0]}.")


def expand(paths: Sequence[str], media: Media) -> list[str]:
    """Files stay as they are; a folder gives the `media` at any depth below it."""
    files = []
    for path in map(any_path, paths):
        found = media.find(path) if path.is_dir() else [str(path)]
        if not found:
            raise UserError(f"The folder {path} holds no {media.plural}.")
        files += found
    return files


def predict(net: Pretrained, files: Sequence[str], top_k: int) -> Iterator[dict[str, Any]]:
    """For each file in turn: `file`, and `top`, a list of `index`, `label` and `probability`.

    A regression gives its `value` for `top`: a number, or a list if it has several outputs. A file
    that cannot be read is named in a warning.
    """
    if not net.labels:
        raise UserError("This model has no head, so it cannot classify. Fine-tune it first.")
    view = net.preprocess
    batch = min(_BATCH, len(files)) if view.media != VIDEOS else 1
    with tolerating(1.0):
        batches = evaluation_batches(files, lambda x: {"views": view.every_view(x)}, batch=batch)

    def logits(views: Any) -> np.ndarray:
        arrays, structure = jax.tree.flatten(views)
        in_turn = zip(*(array.swapaxes(0, 1) for array in arrays), strict=True)
        inputs = (view.normalize(jax.tree.unflatten(structure, each)) for each in in_turn)
        return np.mean([net(each) for each in inputs], 0)

    with prefetch(batches) as stream:
        scored = (zip(logits(x["views"]), x["mask"], strict=True) for x in stream)
        for file, (row, is_read) in zip(files, itertools.chain.from_iterable(scored), strict=False):
            if is_read:
                yield {"file": file, **_interpret(net, row, top_k)}


def _interpret(net: Pretrained, outputs: np.ndarray, top_k: int) -> dict[str, Any]:
    if net.regression:
        return {"value": outputs.squeeze().tolist()}
    chances, labels = (_sigmoid if net.multi_label else softmax)(outputs), net.labels
    best = np.argsort(-chances, kind="stable")[:top_k].tolist()
    return {"top": [dict(index=i, label=labels[i], probability=float(chances[i])) for i in best]}


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


def softmax(logits: np.ndarray) -> np.ndarray:
    """In NumPy, since jax would first compile five programs for it."""
    weights = np.exp(logits.astype(np.float32) - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)
