"""Detects what kind of source a name stands for, and reads it."""

import re
from pathlib import Path

from vit_jax.data.preprocessing import Resolution, parse_size
from vit_jax.errors import UserError
from vit_jax.files import PathLike, any_path, no_such_path, read_json
from vit_jax.training import checkpoints
from vit_jax.training.workdir import CONFIG_FILE, LAUNCH_KEY
from vit_jax.weights import native, npz, timm, transformers
from vit_jax.weights.hub import Repository
from vit_jax.weights.stored import TEACHER, Description, Stored

_KINDS = (
    "A source is a workdir, one of its checkpoints, a soup, a Google or big_vision .npz, a "
    "transformers or timm folder, or a Hugging Face name such as google/vit-base-patch16-224."
)
_OTHER_FORMATS = (".safetensors", ".bin", ".pt", ".pth", ".pkl", ".ckpt", ".msgpack", ".json")


def read_source(source: PathLike, grid: Resolution | None = None) -> Stored:
    """`grid` is the rows and columns of an `.npz` file's positions, if they are not square."""
    path = checkpoints.follow_best(any_path(source))
    if path.is_file() and path.suffix not in _OTHER_FORMATS:
        return npz.read(path, None if grid is None else parse_size(grid, "source_grid"))
    if grid is not None:
        raise UserError(f"Only an .npz file takes a source grid; {source} records its own.")
    if repository := find_repository(source):
        config = read_json(repository.require("config.json"))
        return (timm if "architecture" in config else transformers).read(repository, config)
    if path.is_dir():
        return _read_folder(path)
    if path.exists():
        raise UserError(f"{path} is not a checkpoint by itself. {_KINDS}")
    raise no_such_path("source", path, _KINDS)


def find_repository(source: PathLike) -> Repository | None:
    """If `source` is a Hugging Face name, or a folder that another library has written."""
    path = checkpoints.follow_best(any_path(source))
    if path.exists():
        is_foreign = (path / CONFIG_FILE).is_file() and not (path / native.METADATA_FILE).exists()
        if not is_foreign or checkpoints.list_checkpoints(path):
            return None
        return None if LAUNCH_KEY in read_json(path / CONFIG_FILE) else Repository(str(path))
    # A slip in the name of a local folder should not be sent to the hub.
    beside = path.parent.is_dir() and any(path.parent.iterdir())
    is_hub_name = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)
    if is_hub_name and path.suffix != ".npz" and not beside:
        return Repository(str(source), on_hub=True)
    return None


def _read_folder(path: Path) -> Stored:
    if (path / native.METADATA_FILE).exists():
        return native.read(path)
    if checkpoints.is_checkpoint(path):
        return _read_checkpoint(path)
    if found := checkpoints.list_checkpoints(path):
        return checkpoints.read_newest_sound(found, _read_checkpoint)
    if not (path / CONFIG_FILE).exists():
        raise UserError(f"{path} holds no checkpoint. {_KINDS}")
    raise UserError(f"The run in {path} has not saved a checkpoint yet.")


def _read_checkpoint(checkpoint: Path) -> Stored:
    metadata = checkpoints.read_metadata(checkpoint)
    try:
        description = Description.from_json(metadata["meaning"])
    except KeyError:
        raise UserError(
            f"{checkpoint} is of the task {metadata['task']!r}, which does not describe an image "
            "model. vit_jax.read_variables gives its arrays."
        ) from None
    arrays = checkpoints.read_arrays(checkpoint)
    own = {name: array for name, array in arrays.items() if not name.startswith(f"{TEACHER}/")}
    return Stored(str(checkpoint), description, own)
