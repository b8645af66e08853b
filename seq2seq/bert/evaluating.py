"""`evaluate` for a BERT: chooses the split, and never passes off training data as a test."""

from typing import Any

from seq2seq.bert import scoring
from seq2seq.bert.description import Description
from seq2seq.bert.encoder import TextEncoder
from seq2seq.data.documents import Documents
from seq2seq.data.labelled import Labelled, LabelledSet
from seq2seq.data.masking import MaskedPairs
from seq2seq.data.plain_text import choose_split, find_splits
from seq2seq.data.records import NoColumn
from seq2seq.data.rows import Rows
from vit_jax import meshes
from vit_jax.errors import UserError
from vit_jax.files import PathLike
from vit_jax.log import log

_BATCH = 32


def evaluate(
    net: TextEncoder,
    dataset: PathLike,
    split: str | None,
    batch: int | None,
    tfds_data_dir: PathLike | None,
) -> dict[str, Any]:
    known, batch, more = net._description, batch or _BATCH, {}
    evaluator: Any
    if known.targets:
        columns = known.reading.get("text_columns", ()), known.reading.get("label_column")
        split, data = _labelled(LabelledSet(dataset, *columns, tfds_data_dir), split, known)
        if known.reading.get("is_paired", data.is_paired) != data.is_paired:
            kind = "single" if data.is_paired else "pairs of"
            raise UserError(f"This model takes {kind} texts, unlike those in {data.name}.")
        rows = Rows.encode(data, known.targets.encode(data), known.vocabulary, known.max_length)
        evaluator = scoring.label_evaluator(net.model, rows, batch)
        more["metric"] = known.reading.get("metric") or scoring.metric_of(data.name, known.targets)
    else:
        net._require_token_head()
        split, documents = _text(dataset, split, known)
        pairs = MaskedPairs(documents, known.vocabulary, known.max_length)
        evaluator = scoring.pretraining_evaluator(net.model, pairs, batch)
    mesh = meshes.create_mesh()
    result = evaluator(meshes.place(net.variables, meshes.replicated(mesh)), mesh)
    if "next_head" in net._untrained:
        del result["next_loss"], result["next_accuracy"]
    return {**result, **more, "split": split}


def _labelled(data: LabelledSet, split: str | None, known: Description) -> tuple[str, Labelled]:
    if split is None and "test" in data.splits:
        try:
            return _unseen("test", data.read("test"), known, may_hold_out=False)
        except NoColumn as error:
            if not data.validation_split():
                raise
            log.info(f"{error} Taking the split {data.validation_split()!r} instead.")
    name = split or data.validation_split() or "train"
    return _unseen(name, data.read(name), known, may_hold_out=split is None)


def _text(dataset: PathLike, split: str | None, known: Description) -> tuple[str, Documents]:
    splits = find_splits(dataset)
    name = split or next(each for each in ("test", "val", "train") if each in splits)
    text = choose_split(splits, "train" if name == "holdout" else name)
    documents = Documents.encode(text, known.vocabulary)
    if name != "holdout":
        return _unseen(name, documents, known, may_hold_out=split is None)
    if not (held := documents.hold_out()[1]):
        raise UserError(f"{dataset} has too few documents for a holdout.")
    return name, held


def _unseen(split: str, data: Any, known: Description, *, may_hold_out: bool) -> tuple[str, Any]:
    rest, held = data.hold_out()
    if may_hold_out and held and rest.fingerprint == known.data_fingerprint:
        return "holdout", held
    if known.data_fingerprint in (data.fingerprint, rest.fingerprint):
        log.warning(f"The model was trained on the split {split!r}, so this is no test.")
    return split, data
