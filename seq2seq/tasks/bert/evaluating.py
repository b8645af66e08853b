"""`evaluate` for a BERT."""

import functools
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import numpy as np

from seq2seq.data import splits
from seq2seq.data.documents import DocumentSet
from seq2seq.data.labelled import ROLES, Labelled, LabelledSet
from seq2seq.data.masking import MaskedPairs
from seq2seq.data.plain_text import find_splits
from seq2seq.data.rows import Rows
from seq2seq.data.targets import Targets
from seq2seq.models.bert.extras import BertExtras
from seq2seq.tasks.bert import scoring
from vit_jax.core.errors import UserError
from vit_jax.core.log import log
from vit_jax.data.columns import Columns
from vit_jax.io.files import PathLike
from vit_jax.io.table import NoColumn
from vit_jax.tasks.common.chances import softmax
from vit_jax.tasks.common.class_report import Inputs, add_classes
from vit_jax.tasks.common.findings import MOST_SHOWN, Findings
from vit_jax.weights.description import Description

_BATCH = 32


def evaluator_for(
    model: nn.Module,
    description: Description,
    dataset: PathLike,
    split: str | None,
    batch: int | None,
    tfds_data_dir: PathLike | None,
    include_seen: bool,
    columns: Mapping[str, str] | None,
    findings: Findings | None,
) -> tuple[Any, dict[str, Any]]:
    """And what its result does not tell: `split`, `seen` and a classifier's `metric`."""
    text, batch = BertExtras.of(description), batch or _BATCH
    label = text.reading.get("label_column")
    usual = {**description.columns, **({"label": str(label)} if label else {})}
    chosen = Columns.of_model(usual, columns, ROLES)
    evaluator: Any
    if text.targets:
        text_columns = text.reading.get("text_columns", ())
        read = functools.partial(LabelledSet, dataset, text_columns, tfds_data_dir=tfds_data_dir)
        tables, memory = splits.open_for(description, dataset, chosen, read)
        name = split or _default_split(tables)
        data, more = splits.for_evaluation(
            tables, name, description, memory, include_seen=include_seen
        )
        if text.reading.get("is_paired", data.is_paired) != data.is_paired:
            kind = "single" if data.is_paired else "pairs of"
            raise UserError(f"This model takes {kind} texts, unlike those in {data.name}.")
        rows = Rows.encode(data, text.targets.encode(data), text.vocabulary, text.max_length)
        each = functools.partial(_report, findings, text.targets, data) if findings else None
        evaluator = scoring.label_evaluator(model, rows, batch, each)
        more["metric"] = text.reading.get("metric") or scoring.metric_of(data.name, text.targets)
    else:
        chosen.refuse_for(dataset)
        texts = DocumentSet(dataset, find_splits(dataset), text.vocabulary)
        name = split or next(each for each in ("test", "val", "train") if each in texts.splits)
        documents, more = splits.for_evaluation(
            texts, name, description, description.memory, include_seen=include_seen
        )
        if len(documents) < 2:
            raise UserError(f"{dataset} has too few documents that the model was not trained on.")
        pairs = MaskedPairs(documents, text.vocabulary, text.max_length)
        evaluator = scoring.pretraining_evaluator(model, pairs, batch)
    return evaluator, more


def _report(findings: Findings, targets: Targets, data: Labelled, logits: np.ndarray) -> None:
    def texts(n: int) -> dict[str, str]:
        second = {"second": data.texts.targets[n]} if data.is_paired else {}
        return {"text": data.texts.sources[n], **second}

    labels = targets.encode(data)
    if targets.classes:
        verdicts = labels, logits.argmax(1), softmax(logits).max(1)
        return add_classes(findings, targets.classes, Inputs(texts), *verdicts)
    truth, said = (
        x.astype(float) * targets.deviation + targets.mean for x in (labels, logits[:, 0])
    )
    findings.rows += (
        {**texts(n), "label": truth[n], "prediction": said[n]} for n in range(len(said))
    )
    worst = np.argsort(-abs(said - truth), kind="stable")[:MOST_SHOWN].tolist()
    rows = ([*texts(n).values(), f"{truth[n]:.4g}", f"{said[n]:.4g}"] for n in worst)
    findings.page.heading("The largest errors")
    findings.page.table([*map(str.capitalize, findings.rows[0])], rows, words=len(texts(0)))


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
