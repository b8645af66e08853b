"""`training_data.json`: what a transformers folder has no place for, about a model's data."""

from collections.abc import Mapping
from typing import Any

from vit_jax.data.memory import Memory
from vit_jax.io.files import read_json
from vit_jax.io.publishing import json_bytes
from vit_jax.weights.hub import Repository

FILE = "training_data.json"


def pack(memory: Memory | None, **more: Any) -> dict[str, bytes]:
    """No file for a model of which nothing is known."""
    content = {"memory": memory and memory.as_json, **more}
    return {FILE: json_bytes(content)} if any(content.values()) else {}


def read(repository: Repository, config: Mapping[str, Any]) -> dict[str, Any]:
    """Empty unless `config` points to the file, so that no other model costs a request."""
    if config.get("training_data") != FILE or not (file := repository.find(FILE)):
        return {}
    return (content := read_json(file)) | {"memory": Memory.from_json(content.get("memory"))}


def pointer(files: Mapping[str, bytes]) -> dict[str, str]:
    """For `config.json`."""
    return {"training_data": FILE} if files else {}
