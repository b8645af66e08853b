"""`evaluate` for a BERT."""

import functools
from collections.abc import Mapping
from typing import Any

from seq2seq.bert import scoring
from seq2seq.bert.encoder import TextEncoder
from seq2seq.data import splits
from seq2seq.data.documents import DocumentSet
from seq2seq.data.labelled import ROLES, LabelledSet
from seq2seq.data.masking import MaskedPairs
from seq2seq.data.plain_text import find_splits
from seq2seq.data.rows import Rows
from vit_jax.core.errors import UserError
from vit_jax.core.log import log
from vit_jax.data.columns import Columns
from vit_jax.io.files import PathLike
from vit_jax.io.table import NoColumn
from vit_jax.runtime import meshes

_BATCH = 32


def evaluate(
    net: TextEncoder,
    dataset: PathLike,
    split: str | None,
    batch: int | None,
    tfds_data_dir: PathLike | None,
    include_seen: bool,
    columns: Mapping[str, str] | None,
) -> dict[str, Any]:
    known, batch = net._description, batch or _BATCH
    label = known.reading.get("label_column")
    chosen = Columns.of_model(
        {**known.columns, **({"label": str(label)} if label else {})}, columns, ROLES
    )
    evaluator: Any
    if known.targets:
        text_columns = known.reading.get("text_columns", ())
        read = functools.partial(LabelledSet, dataset, text_columns, tfds_data_dir=tfds_data_dir)
        tables, memory = splits.open_for(known, dataset, chosen, read)
        name = split or _default_split(tables)
        data, more = splits.for_evaluation(tables, name, known, memory, include_seen=include_seen)
        if known.reading.get("is_paired", data.is_paired) != data.is_paired:
            kind = "single" if data.is_paired else "pairs of"
            raise UserError(f"This model takes {kind} texts, unlike those in {data.name}.")
        rows = Rows.encode(data, known.targets.encode(data), known.vocabulary, known.max_length)
        evaluator = scoring.label_evaluator(net.model, rows, batch)
        more["metric"] = known.reading.get("metric") or scoring.metric_of(data.name, known.targets)
    else:
        net._require_token_head()
        chosen.refuse_for(dataset)
        texts = DocumentSet(dataset, find_splits(dataset), known.vocabulary)
        name = split or next(each for each in ("test", "val", "train") if each in texts.splits)
        documents, more = splits.for_evaluation(
            texts, name, known, known.memory, include_seen=include_seen
        )
        if len(documents) < 2:
            raise UserError(f"{dataset} has too few documents that the model was not trained on.")
        pairs = MaskedPairs(documents, known.vocabulary, known.max_length)
        evaluator = scoring.pretraining_evaluator(net.model, pairs, batch)
    mesh = meshes.create_mesh()
    result = evaluator(meshes.place(net.variables, meshes.replicated(mesh)), mesh)
    if "next_head" in net._untrained:
        del result["next_loss"], result["next_accuracy"]
    return {**result, **more}


def _default_split(data: LabelledSet) -> str:
    other = data.validation_split() or "train"
    if "test" not in data.splits:
        return other
    try:
        data.read("test")
    except NoColumn as error:
        log.info(f"{error} Taking the split {other!r} instead.")
        return other
    return "test"
