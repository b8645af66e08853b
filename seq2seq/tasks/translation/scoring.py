"""sacreBLEU and chrF on detokenised text, the same way during training and for `evaluate`."""

import re
from collections.abc import Sequence
from typing import Any

from vit_jax.tasks.common.findings import MOST_SHOWN, Findings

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


def add_sentences(
    findings: Findings, sources: Sequence[str], references: Sequence[str], outputs: Sequence[str]
) -> None:
    """By chrF, since BLEU is zero for most single sentences."""
    from sacrebleu.metrics import CHRF

    chrf = CHRF()
    for source, reference, output in zip(sources, references, outputs, strict=True):
        texts = dict(source=source, reference=reference, translation=output)
        findings.rows.append({**texts, "chrf": chrf.sentence_score(output, [reference]).score})
    findings.page.heading("The worst sentences")
    findings.page.text("A low score can also mean that the reference is wrong, or very free.")
    worst = sorted(findings.rows, key=lambda row: row["chrf"])[:MOST_SHOWN]
    rows = ([x["source"], x["reference"], x["translation"], f"{x['chrf']:.1f}"] for x in worst)
    findings.page.table(["Source", "Reference", "Translation", "chrF"], rows, words=3)
