"""sacreBLEU and chrF on detokenised text, the same way during training and for `evaluate`."""

from collections.abc import Sequence
from typing import Any

from seq2seq.data.parallel import Corpus
from seq2seq.translator import Translator
from vit_jax.errors import UserError, some
from vit_jax.files import PathLike
from vit_jax.log import log

# For languages without spaces. sacreBLEU's own choice for Japanese would need MeCab.
_TOKENIZERS = {"zh": "zh", "ja": "char", "th": "char"}


def score(translations: Sequence[str], references: Sequence[str], language: str) -> dict[str, Any]:
    from sacrebleu.metrics import BLEU, CHRF

    bleu, chrf = BLEU(tokenize=_TOKENIZERS.get(language[:2].lower(), "13a")), CHRF()
    return {
        "count": len(references),
        "bleu": bleu.corpus_score(translations, [references]).score,
        "chrf": chrf.corpus_score(translations, [references]).score,
        "signature": str(bleu.get_signature()),
        "chrf_signature": str(chrf.get_signature()),
    }


def evaluate(
    translator: Translator,
    dataset: PathLike,
    *,
    split: str | None = None,
    beam: int = 4,
    alpha: float = 0.6,
    batch: int | None = None,
) -> dict[str, Any]:
    """`count`, cased `bleu` and `chrf` (0 to 100), their signatures, and the `decoding` settings.

    Args:
      translator: from `load`.
      dataset: a folder of parallel text, or a TSV file.
      split: by default the one whose name holds "test", or else "val". Data without either is
        evaluated whole, unless the model was trained on it: then only what training held out.
      beam, alpha, batch: as for `Translator.translate`.
    """
    corpus = Corpus(dataset, *translator.languages)
    split = split or _default_split(corpus, translator._description.data_fingerprint)
    pairs = corpus.read(split)
    if not len(pairs):
        raise UserError(f"The split {split!r} of {corpus.path} is empty.")
    log.info(f"Translating the {len(pairs):,} sentences of {corpus.path}, split {split!r}.")
    translations = translator.translate(pairs.sources, beam=beam, alpha=alpha, batch=batch)
    decoding = dict(beam=beam, alpha=alpha if beam > 1 else 0.0, average=translator._averaged)
    scores = score(translations, pairs.targets, translator.languages[1])
    return {**scores, "split": split, "decoding": decoding}


def _default_split(corpus: Corpus, trained_on: str) -> str:
    splits = corpus.splits
    tests = [name for name in splits if "test" in name.lower()]
    choices = ["test"] if "test" in splits else tests or (["val"] if "val" in splits else splits)
    if len(choices) > 1:
        raise UserError(f"{corpus.path} has the splits {some(choices, 10)}. Choose with --split.")
    is_training = choices == ["train"] and corpus.read("train").fingerprint() == trained_on
    return "holdout" if is_training else choices[0]
