"""Opens a parallel corpus, in text files or from TFDS, and chooses among its splits."""

import os
from collections.abc import Iterator, Mapping

from seq2seq.data.pairs import Pairs
from seq2seq.data.parallel import TextFiles
from vit_jax.core.errors import UserError, a_few
from vit_jax.data import cache
from vit_jax.data.columns import Columns
from vit_jax.data.sources import tfds
from vit_jax.data.summary import Summary
from vit_jax.io.files import PathLike
from vit_jax.runtime import hosts


class Corpus:
    """Only the splits that are asked for are read."""

    def __init__(
        self,
        name: PathLike,
        source_lang: str,
        target_lang: str,
        tfds_data_dir: PathLike | None = None,
        columns: Columns | None = None,
    ) -> None:
        self.name, languages = os.fspath(name), (source_lang, target_lang)
        self._reader: TextFiles | _TfdsText
        if tfds.is_tfds(name):
            (columns or Columns()).refuse_for(name)
            self._reader = _TfdsText(tfds.Prepared.open(name, tfds_data_dir), languages)
        else:
            self._reader = TextFiles(name, *languages, columns)
        self.splits = self._reader.splits

    def read(self, split: str) -> Pairs:
        if not len(pairs := self._reader.read(split)):
            raise UserError(f"The split {split!r} of {self.name} is empty.")
        return pairs

    def summary(self, sizes: Mapping[str, int]) -> Summary:
        return Summary(self.name, self._reader.layout, self._reader.columns, (), sizes)

    def is_slice_of_train(self, split: str) -> bool:
        return split == "holdout" and split not in self.splits


class _TfdsText:
    layout = "TFDS"

    def __init__(self, prepared: tfds.Prepared, languages: tuple[str, str]) -> None:
        self.prepared, self.splits, self._languages = prepared, list(prepared.splits), languages
        self.columns = dict(zip(("source", "target"), languages, strict=True))
        texts = prepared.features_of("Text")
        if missing := [language for language in languages if language not in texts]:
            raise UserError(
                f"{prepared.name} has no text in {missing[0]!r}, only: {a_few(texts) or 'none'}. "
                "Check source_lang and target_lang."
            )

    def read(self, split: str) -> Pairs:
        records = self.prepared.records(split)

        def lines() -> Iterator[str]:
            for features in hosts.progress(records, "Reading", len(records)):
                for language in self._languages:
                    yield features[language].bytes_list.value[0].decode(errors="replace")

        files = [file for file, *_ in records.places()]
        key = ["pairs", [cache.stamps(files), records.fingerprint(), self._languages]]
        return Pairs.unpack(cache.cached(key, lambda: Pairs.pack(lines())))
