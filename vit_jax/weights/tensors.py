"""safetensors files. The library checks each declared size against the file's own."""

from pathlib import Path

import numpy as np
import safetensors.numpy

from vit_jax.core.errors import UserError, reason
from vit_jax.io import cloud, limits
from vit_jax.io.files import read_part, size_of
from vit_jax.weights.description import Arrays

FILE = "model.safetensors"


def read(file: Path) -> Arrays:
    try:
        limits.check_fits(file, size_of(file))
        if cloud.is_remote(file):
            return safetensors.numpy.load(read_part(str(file)))
        return safetensors.numpy.load_file(file)
    except UserError:
        raise
    # All but the first two are for a type or a shape that NumPy lacks.
    except (
        safetensors.SafetensorError,
        OSError,
        AttributeError,
        KeyError,
        TypeError,
        ValueError,
    ) as error:
        raise UserError(f"{file} is damaged ({reason(error)}). Download it again.") from error


def pack(arrays: Arrays, **metadata: str) -> bytes:
    """The library would write a transposed array as it lies in memory."""
    in_order = {name: np.require(array, requirements="C") for name, array in arrays.items()}
    return safetensors.numpy.save(in_order, metadata or None)
