"""`export`: gives a loaded model's weights back, in this package's format or another's."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import jax

from vit_jax.api.loading import as_loaded
from vit_jax.core.errors import UserError, check_choice
from vit_jax.core.trees import named_leaves
from vit_jax.io.files import PathLike, any_path
from vit_jax.io.publishing import Content, check_free, publish
from vit_jax.models.formats.converting import WRITERS, write_as
from vit_jax.tasks.common.predictor import Predictor, Program
from vit_jax.tasks.common.quantising import for_storage
from vit_jax.weights import native, stablehlo

FORMATS = ("native", *WRITERS, "stablehlo")


def export(
    net: Predictor | PathLike,
    out: PathLike,
    format: str = "native",
    *,
    overwrite: bool = False,
    approximate: bool = False,
    **options: Any,
) -> None:
    """Writes `net`, at the resolution that it was loaded with.

    What a format cannot hold is refused.

    Args:
      net: from `load`, or a source for it.
      out: a new folder; for "npz", a new file.
      format: "native", "npz", "transformers", "timm" or "stablehlo".
      overwrite: replace an earlier export there.
      approximate: write it although the other library computes it differently, as Google's code
        does with another GELU or norm epsilon.
      **options: those of `net.program`, such as a translator's `beam`.
    """
    check_target(out, format, overwrite=overwrite)
    net = as_loaded(net)
    options, arrays = net.accepted("program", options), net.arrays()
    if format == "native":
        content = native.pack(net.description.to_json(), for_storage(net.description, arrays))
    elif format == "stablehlo":
        content = _as_program(net, options)
    else:
        content = write_as(format, net.description, arrays, approximate)
    publish(any_path(out), content, overwrite=overwrite)


def check_target(out: PathLike, format: str, *, overwrite: bool) -> None:
    check_choice("format", format, FORMATS)
    if (format == "npz") != os.fspath(out).lower().endswith(".npz"):
        raise UserError(f"A name ends in .npz for the format npz, and only for that, unlike {out}.")
    check_free(any_path(out), is_file=format == "npz", overwrite=overwrite)


def _as_program(net: Predictor, options: Mapping[str, Any]) -> Content:
    """In float32, since 16-bit attention may take a kernel that only one platform has."""
    exact = dataclasses.replace(net, model=net.create_model(net.description, "float32"))
    program = Program(*exact.program(**options))
    about = net.description.to_json() | {"labels": net.labels, "memory": None, **program.about}
    stored = for_storage(net.description, named_leaves(jax.device_get(net.variables)))
    packed = stablehlo.pack(program.function, net.variables, stored, program.inputs, about)
    return {**program.files, **packed}
