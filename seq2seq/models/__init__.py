"""The encoder-decoders, and the table that names them."""

from seq2seq.models.registry import create_model, list_models

__all__ = ["create_model", "list_models"]
