"""sacreBLEU and chrF on detokenised text, the same way during training and for `evaluate`."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from seq2seq.bert import evaluating
from seq2seq.bert.encoder import TextEncoder
from seq2seq.data import splits
from seq2seq.data.corpus import Corpus
from seq2seq.data.pair_files import ROLES
from seq2seq.translator import Translator
from vit_jax.core.errors import UserError, a_few
from vit_jax.core.log import log
from vit_jax.data.columns import Columns
from vit_jax.io.files import PathLike

_CHINESE = re.compile("[\u3400-\u9fff\uf900-\ufaff]")
# The other scripts without spaces: kana, Thai, Lao, Tibetan, Burmese, Khmer, the Tai scripts,
# Balinese, Javanese and Yi, and Ethiopic's mark between words.
_UNSPACED = re.compile(
    "[\u3040-\u30ff\uff66-\uff9f\u0e00-\u109f\u1780-\u17ff\u1950-\u19ff\u1a00-\u1aaf"
    "\u1b00-\u1b7f\ua000-\ua4cf\ua980-\ua9ff\uaa60-\uaadf\u1361]"
)
_LONGEST_WORDS = 20  # Characters, on average, in any script that has spaces.


def _tokenizer(text: str) -> str:
    for name, script in (("char", _UNSPACED), ("zh", _CHINESE)):
        if len(script.findall(text)) > len(text) / 10:
            return name
    words = text.split()
    is_unspaced = len(text) > _LONGEST_WORDS * len(words) or len(words) <= text.count("\n") + 1
    return "char" if is_unspaced and len(text.encode(errors="replace")) > 2 * len(text) else "13a"


def score(translations: Sequence[str], references: Sequence[str]) -> dict[str, Any]:
    from sacrebleu.metrics import BLEU, CHRF

    references = list(references)
    bleu, chrf = BLEU(tokenize=_tokenizer("\n".join(references))), CHRF()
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
    include_seen: bool = False,
    columns: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """`count`, cased `bleu` and `chrf` (0 to 100), their signatures, and the `decoding` settings.

    A fine-tuned BERT gives its kind's scores, and names the task's own as `metric`. Any other gives
    the losses and accuracies of pretraining. `seen` is how many examples the model was trained
    on, or None if that is not known. They are neither scored nor counted.

    Args:
      net: from `load`.
      dataset: a folder or a file of the kind of text that it trains on, or "tfds:NAME".
      split: by default the one whose name holds "test", or else "val". Data without either is
        taken whole.
      beam, alpha, batch: as for `Translator.translate`.
      tfds_data_dir: where TFDS keeps its data sets.
      include_seen: also score the examples that the model was trained on.
      columns: as the config's, such as {"label": "sentiment"}. By default as in training.
    """
    if isinstance(net, TextEncoder):
        return evaluating.evaluate(net, dataset, split, batch, tfds_data_dir, include_seen, columns)
    known = net._description
    chosen = Columns.of_model(known.columns, columns, ROLES)
    read = functools.partial(Corpus, dataset, *net.languages, tfds_data_dir)
    corpus, memory = splits.open_for(known, dataset, chosen, read)
    name = split or _default_split(corpus)
    pairs, about = splits.for_evaluation(corpus, name, known, memory, include_seen=include_seen)
    log.info(f"Translating {len(pairs):,} sentences of {corpus.name}, split {about['split']!r}.")
    translations = net.translate(pairs.sources, beam=beam, alpha=alpha, batch=batch)
    decoding = dict(beam=beam, alpha=alpha if beam > 1 else 0.0, average=net._averaged)
    return {**score(translations, pairs.targets), **about, "decoding": decoding}


def _default_split(corpus: Corpus) -> str:
    names = corpus.splits
    tests = [name for name in names if "test" in name.lower()]
    choices = ["test"] if "test" in names else tests or (["val"] if "val" in names else names)
    if len(choices) > 1:
        raise UserError(f"{corpus.name} has the splits {a_few(choices, 10)}. Choose with --split.")
    return choices[0]
