"""Files in the Hugging Face layout, from a folder or from the hub."""

from pathlib import Path

from vit_jax.errors import UserError
from vit_jax.files import read_json
from vit_jax.weights.stored import Arrays


def download(name: str, *patterns: str) -> Path:
    """The local folder of a hub model, holding at least its files that match `patterns`."""
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:  # The HTTP client's errors, which differ between releases.
        cause = (str(error).splitlines() or [type(error).__name__])[0]
        raise UserError(
            f"{name} is no file or folder here, and the Hugging Face hub did not give a model of "
            f"that name ({cause}). Check the name and the connection."
        ) from error


def read_safetensors(folder: Path) -> Arrays:
    """`model.safetensors`, or the shards that its index lists."""
    import safetensors.numpy

    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists():
        names = ["model.safetensors"]
    elif index.exists():
        names = sorted(set(read_json(index).get("weight_map", {}).values()))
    else:
        raise UserError(
            f"{folder} has no model.safetensors. Pickled weights such as pytorch_model.bin are never "
            "opened; save the model again with transformers' save_pretrained."
        )
    arrays: Arrays = {}
    for name in names:
        if Path(name).name != name:
            raise UserError(f"{index} names {name!r}, which is outside its folder.")
        try:
            arrays |= safetensors.numpy.load_file(folder / name)
        except (safetensors.SafetensorError, OSError, TypeError) as error:
            raise UserError(f"Cannot read {folder / name} ({error}). Download it again.") from error
    return arrays
