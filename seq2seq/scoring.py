"""sacreBLEU and chrF on detokenised text, the same way during training and for `evaluate`."""

import re
from collections.abc import Sequence
from typing import Any

from seq2seq.bert import evaluating
from seq2seq.bert.encoder import TextEncoder
from seq2seq.data.corpus import Corpus
from seq2seq.data.pairs import Pairs
from seq2seq.translator import Translator
from vit_jax.errors import UserError, some
from vit_jax.files import PathLike
from vit_jax.log import log

# For scripts without spaces: kana, Thai, Lao, Burmese and Khmer, and then Chinese.
_TOKENIZERS = {
    "char": re.compile("[\u3040-\u30ff\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]"),
    "zh": re.compile("[\u4e00-\u9fff]"),
}


def score(translations: Sequence[str], references: Sequence[str]) -> dict[str, Any]:
    from sacrebleu.metrics import BLEU, CHRF

    references = list(references)
    text = "".join(references)
    fitting = (name for name, own in _TOKENIZERS.items() if len(own.findall(text)) > len(text) / 10)
    bleu, chrf = BLEU(tokenize=next(fitting, "13a")), CHRF()
    return {
        "count": len(references),
        "bleu": bleu.corpus_score(translations, [references]).score,
        "chrf": chrf.corpus_score(translations, [references]).score,
        "signature": str(bleu.get_signature()),
        "chrf_signature": str(chrf.get_signature()),
    }


def evaluate(
    net: Translator | TextEncoder,
    dataset: PathLike,
    *,
    split: str | None = None,
    beam: int = 4,
    alpha: float = 0.6,
    batch: int | None = None,
    tfds_data_dir: PathLike | None = None,
) -> dict[str, Any]:
    """`count`, cased `bleu` and `chrf` (0 to 100), their signatures, and the `decoding` settings.

    A fine-tuned BERT gives its kind's scores, and names the task's own as `metric`. Any other gives
    the losses and accuracies of pretraining.

    Args:
      net: from `load`.
      dataset: a folder or a file of the kind of text that it trains on, or "tfds:NAME".
      split: by default the one whose name holds "test", or else "val". Data without either is
        evaluated whole, unless the model was trained on it: then only what training held out.
      beam, alpha, batch: as for `Translator.translate`.
      tfds_data_dir: where TFDS keeps its data sets.
    """
    if isinstance(net, TextEncoder):
        return evaluating.evaluate(net, dataset, split, batch, tfds_data_dir)
    corpus = Corpus(dataset, *net.languages, tfds_data_dir)
    split, pairs = _choose(corpus, split, net._description.data_fingerprint)
    if not len(pairs):
        raise UserError(f"The split {split!r} of {corpus.name} is empty.")
    log.info(f"Translating the {len(pairs):,} sentences of {corpus.name}, split {split!r}.")
    translations = net.translate(pairs.sources, beam=beam, alpha=alpha, batch=batch)
    decoding = dict(beam=beam, alpha=alpha if beam > 1 else 0.0, average=net._averaged)
    scores = score(translations, pairs.targets)
    return {**scores, "split": split, "decoding": decoding}


def _choose(corpus: Corpus, split: str | None, trained_on: str) -> tuple[str, Pairs]:
    """Never passes off the pairs that the model was trained on as a test."""
    name = split or _default_split(corpus)
    pairs = corpus.read(name)
    whole = corpus.read("train") if corpus.is_slice_of_train(name) else pairs
    rest, held = whole.hold_out()
    if whole.fingerprint == trained_on:
        log.warning("The model was trained on these very pairs; none of them was held out.")
    elif split is None and rest.fingerprint == trained_on:
        return "holdout", held
    return name, pairs


def _default_split(corpus: Corpus) -> str:
    splits = corpus.splits
    tests = [name for name in splits if "test" in name.lower()]
    choices = ["test"] if "test" in splits else tests or (["val"] if "val" in splits else splits)
    if len(choices) > 1:
        raise UserError(f"{corpus.name} has the splits {some(choices, 10)}. Choose with --split.")
    return choices[0]
