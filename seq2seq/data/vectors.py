"""Starts embeddings from word vectors in GloVe's or word2vec's text format."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vit_jax.core.errors import UserError
from vit_jax.core.log import log
from vit_jax.data.text.vocabulary import WORD_START, Vocabulary
from vit_jax.io.files import any_path
from vit_jax.io.text_files import NotText, stream_lines


def read_vectors(files: Sequence[str], vocabulary: Vocabulary, width: int) -> dict[int, np.ndarray]:
    """A vector for each piece that starts a word and is in a file, as it is or in lower case."""
    pieces = vocabulary.pieces(range(len(vocabulary)))
    words = {i: piece[1:] for i, piece in enumerate(pieces) if piece.startswith(WORD_START)}
    wanted = {form for word in words.values() for form in (word, word.lower())}
    found: dict[str, np.ndarray] = {}
    for file in files:
        try:
            found = _read_file(any_path(file), wanted, width) | found
        except NotText as error:
            raise UserError(f"{error} Binary word vectors need the text format.") from error
    forms = {index: word if word in found else word.lower() for index, word in words.items()}
    vectors = {index: found[form] for index, form in forms.items() if form in found}
    if not vectors:
        raise UserError(f"No word of the vocabulary is in {', '.join(files)}.")
    log.info(f"Found word vectors for {len(vectors):,} of the {len(vocabulary):,} pieces.")
    return vectors


def _read_file(path: Path, wanted: set[str], width: int) -> dict[str, np.ndarray]:
    found: dict[str, np.ndarray] = {}
    checked = False
    for number, line in enumerate(stream_lines(path), 1):
        word, _, rest = line.strip().replace("\t", " ").partition(" ")
        if not word or (checked and word not in wanted):
            continue
        values = rest.split()
        if not checked and len(values) == 1 and word.isdecimal():
            continue  # word2vec's header: the count and the width.
        if checked and len(values) > width:
            continue  # GloVe has a few entries of several words.
        if len(values) != width:
            raise UserError(
                f"{path}, line {number} has {len(values)} numbers, but model.width is {width}."
            )
        try:
            vector = np.array(values, np.float32)
        except ValueError:
            vector = np.array([np.nan], np.float32)
        if not np.isfinite(vector).all():
            raise UserError(f"{path}, line {number} holds something other than finite numbers.")
        checked = True
        found.setdefault(word, vector)
    return found
