"""`export`, for a translation model or a BERT."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from seq2seq.bert import exporting as bert_exporting
from seq2seq.bert.encoder import TextEncoder
from seq2seq.models import create_model
from seq2seq.translator import Translator
from vit_jax.core.errors import UserError, check_count
from vit_jax.core.tokens import PAD
from vit_jax.core.trees import Variables
from vit_jax.io.files import PathLike, any_path
from vit_jax.io.publishing import Content, publish
from vit_jax.layers import search
from vit_jax.weights import exporting, native, stablehlo
from vit_jax.weights.outgoing import cannot_hold


def export(
    net: Translator | TextEncoder,
    out: PathLike,
    format: str = "native",
    *,
    beam: int = 4,
    overwrite: bool = False,
) -> None:
    """Writes `net` with its vocabulary.

    Args:
      net: from `load`.
      out: a new folder.
      format: "native" or "stablehlo", or for a BERT "transformers".
      beam: of the search that a translation model's StableHLO holds.
      overwrite: replace an earlier export there.
    """
    if not isinstance(net, Translator | TextEncoder):
        raise UserError(f"export takes what seq2seq.load gives, not a {type(net).__name__}.")
    check_target(out, format, overwrite=overwrite)
    check_count("beam", beam)
    if isinstance(net, TextEncoder):
        content = bert_exporting.pack(net, format)
    else:
        content = _pack_translator(net, format, beam)
    publish(any_path(out), content, overwrite=overwrite)


def check_target(out: PathLike, format: str, *, overwrite: bool) -> None:
    if format == "npz":
        raise cannot_hold("npz", "model, but only Google's image models")
    exporting.check_target(out, format, overwrite=overwrite)


def _pack_translator(net: Translator, format: str, beam: int) -> Content:
    known, arrays = net._description, exporting.finite_arrays(net.variables)
    if format == "transformers":
        raise cannot_hold(format, f"{known.model}, but of the text models only a BERT")
    if format == "native":
        return native.pack(known.to_json(), arrays, task="translation")
    return _as_program(net, beam)


def _as_program(net: Translator, beam: int) -> Content:
    """The whole search: source ids [N, max_length] -> target ids, both padded with 0."""
    known = net._description
    model = create_model(known.model, len(known.vocabulary), dtype="float32", **known.options)
    limits = np.array([net._limit(length) for length in range(known.max_length + 1)], np.int32)

    def translate(variables: Variables, source: jax.Array) -> jax.Array:
        own = jnp.asarray(limits)[(source != PAD).sum(1)]
        settings: dict[str, Any] = dict(length=int(limits[-1]), beam=beam, alpha=0.6)
        return search.decode(model, variables, source, own, **settings).ids

    source = jax.ShapeDtypeStruct((stablehlo.any_batch(), known.max_length), np.int32)
    about = {
        name: value for name, value in vars(known).items() if name not in ("vocabulary", "memory")
    }
    files = stablehlo.pack(translate, net.variables, (source,), about | {"beam": beam})
    return {"vocabulary.model": known.vocabulary.model, **files}
