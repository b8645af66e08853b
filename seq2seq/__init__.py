"""Encoder-decoders and BERT in JAX and Flax, on the layers and the trainer of `vit_jax`.

The names in `__all__` are the public API; every other name may change between releases.
"""

from typing import TYPE_CHECKING

from vit_jax import lazy

if TYPE_CHECKING:
    from seq2seq.alignment import Alignment
    from seq2seq.bert.encoder import TextEncoder
    from seq2seq.exporting import export
    from seq2seq.models import create_model, list_models
    from seq2seq.scoring import evaluate
    from seq2seq.sources import load
    from seq2seq.translator import Translator
    from vit_jax.launch import train

__all__ = [
    "Alignment",
    "TextEncoder",
    "Translator",
    "create_model",
    "evaluate",
    "export",
    "list_models",
    "load",
    "train",
]

_HOMES = {
    ".alignment": ("Alignment",),
    ".bert.encoder": ("TextEncoder",),
    ".exporting": ("export",),
    ".models": ("create_model", "list_models"),
    ".scoring": ("evaluate",),
    ".sources": ("load",),
    ".translator": ("Translator",),
    "vit_jax.launch": ("train",),
}
__getattr__, __dir__ = lazy.exports(__name__, _HOMES)
