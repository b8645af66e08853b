"""Tells which kind of text a data set is, for an `inspect` that names no config."""

import contextlib
from collections.abc import Mapping

from seq2seq.data.corpus import Corpus
from seq2seq.data.labelled import LabelledSet
from vit_jax.core.errors import UserError
from vit_jax.data.sources import tfds
from vit_jax.data.sources.places import locate
from vit_jax.data.sources.tables import roles
from vit_jax.io.cells import SUFFIXES
from vit_jax.io.files import files_in
from vit_jax.io.table import Table
from vit_jax.io.text_files import suffix_of

_PARALLEL, _LABELLED, _PLAIN = "translate:transformer_small", "bert:classify", "bert:pretrain"


def usual_recipe(dataset: str, fields: Mapping[str, str]) -> str:
    """`fields` are those that the user has set."""
    if fields.keys() & {"source_lang", "target_lang", "columns.source", "columns.target"}:
        return _PARALLEL
    if fields.keys() & {"columns.label", "label_column", "text_columns"}:
        return _LABELLED
    if tfds.is_tfds(dataset):
        with contextlib.suppress(UserError):
            Corpus(dataset, "en", "de")
            return _PARALLEL
        return _LABELLED
    files = files_in(path) if (path := locate(dataset, "")).is_dir() else [path]
    if tables := [file for file in files if suffix_of(file) in SUFFIXES]:
        with contextlib.suppress(UserError):
            names = {*Table.read(tables[0], LabelledSet.NAMES).names}
            if names & {*roles.LABELS, *LabelledSet.NAMES}:
                return _LABELLED
        return _PARALLEL
    is_plain = all(suffix_of(file) in (".txt", ".tokens", ".raw", ".md", "") for file in files)
    return _PLAIN if is_plain else _PARALLEL
