"""A loaded model that writes a caption for a photo."""

import functools
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from PIL import Image, ImageDraw

from vit_jax.core.fields import Count, checked
from vit_jax.core.log import log
from vit_jax.core.trees import Variables
from vit_jax.data.captions import reading
from vit_jax.data.columns import Columns
from vit_jax.data.dataset import Dataset
from vit_jax.data.loader import Batch
from vit_jax.data.memory import Memory
from vit_jax.data.text.vocabulary import Vocabulary
from vit_jax.io.files import PathLike
from vit_jax.layers import search
from vit_jax.runtime.compiling import jit_forward
from vit_jax.tasks.captioning import scoring
from vit_jax.tasks.common import evaluating, vocabularies
from vit_jax.tasks.common.findings import MOST_SHOWN, Findings, name_of
from vit_jax.tasks.common.pictures import as_jpeg, label_font
from vit_jax.tasks.common.predictor import Program, Result
from vit_jax.tasks.common.pretrained import Pretrained
from vit_jax.training.evaluation import Collector, counts

BEAM = 4

_ALPHA, _WIDTH, _FONT = 0.6, 480, 16


class CaptionPredictor(Pretrained):
    reads: ClassVar[tuple[str, ...]] = ("captions",)
    metrics = ("cider", "bleu")
    reader: ClassVar[Any] = staticmethod(reading.open_captions)

    def predictions(
        self, inputs: Any, *, out: PathLike | None = None, beam: int = BEAM
    ) -> Iterator[Result]:
        """For each: `file` and `caption`. With `out`, that folder gets a `picture` of both."""
        checked("beam", beam, Count)
        return self.one_by_one(inputs, out, "_caption.jpg", lambda item: self.answer(item, beam))

    def answer(self, item: Any, beam: int) -> Result:
        found = self.compiled(self.variables, self.preprocess(item)[None], beam)
        return {"caption": self.vocabulary.decode(np.asarray(found["ids"][0]))}

    def lines(self, result: Result) -> Iterable[str]:
        return self.title(result), f"  {result['caption']}"

    def picture(self, item: Any, result: Result) -> Any:
        return with_text(self.preprocess.decode(item), [result["caption"]])

    def evaluate(
        self,
        dataset: PathLike,
        *,
        split: str | None = None,
        batch: int | None = None,
        tfds_data_dir: PathLike | None = None,
        include_seen: bool = False,
        columns: Mapping[str, str] | None = None,
        beam: int = BEAM,
        findings: Findings | None = None,
    ) -> Result:
        """`cider`, which is CIDEr-D from 0 to 10, and `bleu`, which is BLEU-4 from 0 to 100.

        For events also their `recall` and `precision`, and `recall50` at an IoU of 0.5.
        """
        data = self.open_data(dataset, None, columns)
        for note in data.notes:
            log.info(note)
        examples, seen = evaluating.to_score(
            self.description, data, split, include_seen, "examples"
        )
        evaluator = self.evaluator(examples, batch, checked("beam", beam, Count), findings)
        return self.score(evaluator) | {"seen": seen}

    def open_data(
        self, dataset: PathLike, tfds_data_dir: Any = None, columns: Any = None
    ) -> Dataset:
        data = self.reader(
            dataset, Columns.of_model(self.description.columns, columns, reading.ROLES)
        )
        return data.knowing(self.description.memory or Memory(is_partial=True))

    def evaluator(
        self, examples: Any, batch: int | None, beam: int = BEAM, findings: Findings | None = None
    ) -> Any:
        def measure(variables: Variables, batch: Batch) -> Any:
            found = self.describe(variables, self.preprocess.normalize(batch["input"]), beam)
            return found | {name: x for name, x in batch.items() if name != "input"}

        collector = Collector(examples, self.row, measure, batch=self.usual_batch(batch))

        def evaluate(variables: Variables, mesh: Mesh) -> Result:
            rows = dict(collector.each(variables, mesh))
            scores = self.scores([*rows.values()], [examples[n] for n in rows], findings)
            return scores | counts(len(rows), len(examples))

        return evaluate

    def row(self, example: tuple[Any, Any]) -> Batch:
        return {"input": self.preprocess.view(example[0])}

    def scores(
        self, rows: Sequence[Batch], examples: Sequence[Any], findings: Findings | None
    ) -> Result:
        captions = [self.vocabulary.decode(row["ids"]) for row in rows]
        photos, references = zip(*examples, strict=True)
        if findings:
            each = scoring.cider(captions, references)
            for n, photo in enumerate(photos):
                texts = dict(caption=captions[n], references=" | ".join(references[n]))
                findings.rows.append(dict(file=name_of(photo, n), **texts, cider=float(each[n])))
            findings.page.heading("The worst captions, each above one that the data gives")
            for n in np.argsort(each, kind="stable")[:MOST_SHOWN].tolist():
                picture = as_jpeg(self.preprocess.decode(photos[n]), 224)
                findings.page.picture(picture, captions[n], references[n][0], name_of(photos[n], n))
        return scoring.of_captions(captions, references)

    def describe(self, variables: Variables, inputs: Any, beam: int = BEAM) -> dict[str, jax.Array]:
        """`ids` [N, caption_length], padded after their end."""
        length = self.model.caption_length
        limits = jnp.full(inputs.shape[0], length)
        how = dict[str, Any](length=length, beam=beam, alpha=_ALPHA)
        return {"ids": search.decode(self.model, variables, inputs, limits, **how).ids}

    def program(self) -> Program:
        """It gives the `ids` that beam search finds."""
        return Program(self.describe, super().program()[1], *vocabularies.exported(self.vocabulary))

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return vocabularies.of(self.description)

    @functools.cached_property
    def compiled(self) -> Any:
        each = functools.cache(
            lambda beam: jit_forward(functools.partial(self.describe, beam=beam))
        )
        return lambda variables, inputs, beam: each(beam)(variables, inputs)

    def _facts(self) -> list[str]:
        return super()._facts()[:1]


def with_text(picture: Image.Image, paragraphs: Iterable[str]) -> Image.Image:
    picture = picture.resize((_WIDTH, max(round(picture.height * _WIDTH / picture.width), 1)))
    lines = [line for each in paragraphs for line in textwrap.wrap(each, 2 * _WIDTH // _FONT - 8)]
    sheet = Image.new("RGB", (_WIDTH, picture.height + (_FONT + 6) * len(lines) + 10), "white")
    sheet.paste(picture)
    ImageDraw.Draw(sheet).text(
        (6, picture.height + 4), "\n".join(lines), "black", label_font(_FONT), spacing=6
    )
    return sheet
