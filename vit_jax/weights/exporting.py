"""`export`: gives a loaded model's weights back, in this package's format or another's."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from vit_jax.core.errors import UserError, check_choice
from vit_jax.core.trees import Variables, named_leaves
from vit_jax.io.files import PathLike, any_path
from vit_jax.io.publishing import Content, check_free, publish
from vit_jax.models import create_model
from vit_jax.weights import native, npz_writing, stablehlo
from vit_jax.weights.pretrained import Pretrained
from vit_jax.weights.stored import Arrays
from vit_jax.weights.transformers import writing

FORMATS = ("native", "npz", "transformers", "stablehlo")


def export(
    net: Pretrained,
    out: PathLike,
    format: str = "native",
    *,
    overwrite: bool = False,
    approximate: bool = False,
) -> None:
    """Writes `net`, at the resolution that it was loaded with.

    Args:
      net: from `load`.
      out: a new folder; for "npz", a new file.
      format: "native", "npz", "transformers" or "stablehlo". What it cannot hold is refused.
      overwrite: replace an earlier export there.
      approximate: write it although the other library computes it differently, as Google's code
        does with another GELU or norm epsilon.
    """
    if not isinstance(net, Pretrained):
        raise UserError(f"export takes what vit_jax.load gives, not a {type(net).__name__}.")
    check_target(out, format, overwrite=overwrite)
    known, arrays = net._description, finite_arrays(net.variables)
    packers: dict[str, Callable[[], Content]] = dict(
        native=lambda: native.pack(known.to_json(), arrays),
        npz=lambda: npz_writing.pack(known, arrays, approximate=approximate),
        transformers=lambda: writing.pack(known, arrays, approximate=approximate),
        stablehlo=lambda: _as_program(net),
    )
    publish(any_path(out), packers[format](), overwrite=overwrite)


def check_target(out: PathLike, format: str, *, overwrite: bool) -> None:
    check_choice("format", format, FORMATS)
    if (format == "npz") != os.fspath(out).lower().endswith(".npz"):
        raise UserError(f"A name ends in .npz for the format npz, and only for that, unlike {out}.")
    check_free(any_path(out), is_file=format == "npz", overwrite=overwrite)


def finite_arrays(variables: Variables) -> Arrays:
    arrays = {name: np.asarray(leaf) for name, leaf in named_leaves(variables).items()}
    if broken := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
        raise UserError(f"{broken[0]} is not finite, so the model is of no use.")
    return arrays


def _as_program(net: Pretrained) -> Content:
    """In float32, since 16-bit attention may take a kernel that only one platform has."""
    known, batch = net._description, stablehlo.any_batch()
    model = create_model(known.model, known.num_classes, dtype="float32", **known.options)
    inputs: Any = jax.tree.map(
        lambda view: jax.ShapeDtypeStruct((batch, *view.shape), np.float32), net.preprocess.blank()
    )
    about = known.to_json() | {"labels": net.labels, "memory": None}
    return stablehlo.pack(
        functools.partial(model.apply, train=False), net.variables, (inputs,), about
    )
