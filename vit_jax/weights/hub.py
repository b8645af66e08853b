"""Files in the Hugging Face layout, from a folder or from the hub."""

import dataclasses
import re
from pathlib import Path

from vit_jax.core.errors import UserError, first_line
from vit_jax.io.files import any_path, read_json
from vit_jax.weights import tensors
from vit_jax.weights.description import Arrays


@dataclasses.dataclass(frozen=True)
class Repository:
    """A local folder, or else a model on the hub, whose files are downloaded as they are needed."""

    name: str
    on_hub: bool = False

    def find(self, file: str) -> Path | None:
        if not self.on_hub:
            path = any_path(self.name) / file
            return path if path.is_file() else None
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        try:
            return Path(hf_hub_download(self.name, file))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.HFValidationError as error:
            raise UserError(
                f"{self.name} is no file or folder here, and no valid Hugging Face name."
            ) from error
        except Exception as error:  # The HTTP client's errors, which differ between releases.
            # Offline, the cache still remembers which files the model does not have.
            if not isinstance(try_to_load_from_cache(self.name, file), str | None):
                return None
            raise UserError(
                f"{self.name} is no file or folder here, and the Hugging Face hub did not give its "
                f"{file} ({first_line(error)}). Check the name and the connection."
            ) from error

    def require(self, file: str) -> Path:
        if (path := self.find(file)) is None:
            raise UserError(f"{self.name} has no {file}.")
        return path

    def read_safetensors(self) -> Arrays:
        """`model.safetensors`, or the shards that its index lists."""
        return {name: x for file in self._weight_files() for name, x in tensors.read(file).items()}

    def _weight_files(self) -> list[Path]:
        if whole := self.find("model.safetensors"):
            return [whole]
        index = self.find("model.safetensors.index.json")
        if index is None:
            raise UserError(
                f"{self.name} has no model.safetensors. Pickled weights such as pytorch_model.bin "
                "are never opened; save the model again with transformers' save_pretrained."
            )
        shards = sorted(set(read_json(index).get("weight_map", {}).values()))
        if outside := [name for name in shards if re.search(r"[/\\:]|^\.*$", name)]:
            raise UserError(f"{index} names {outside[0]!r}, which is outside its folder.")
        return [self.require(shard) for shard in shards]
