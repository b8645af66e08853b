"""Opens a parallel corpus, in text files or from TFDS, and chooses among its splits."""

import os
from collections.abc import Iterator

from seq2seq.data.pairs import Pairs
from seq2seq.data.parallel import TextFiles
from vit_jax import hosts
from vit_jax.data import cache, tfds
from vit_jax.errors import UserError, some
from vit_jax.files import PathLike
from vit_jax.log import log


class Corpus:
    """Only the splits that are asked for are read."""

    def __init__(
        self,
        name: PathLike,
        source_lang: str,
        target_lang: str,
        tfds_data_dir: PathLike | None = None,
    ) -> None:
        self.name, languages = os.fspath(name), (source_lang, target_lang)
        self._reader: TextFiles | _TfdsText
        if tfds.is_tfds(name):
            self._reader = _TfdsText(tfds.Prepared.open(name, tfds_data_dir), languages)
        else:
            self._reader = TextFiles(name, *languages)
        self.splits = self._reader.splits

    def read(self, split: str) -> Pairs:
        """The "holdout" is a slice of "train", unless the corpus has a split of that name."""
        if self.is_slice_of_train(split):
            return self.read("train").hold_out()[1]
        if not len(pairs := self._reader.read(split)):
            raise UserError(f"The split {split!r} of {self.name} is empty.")
        return pairs

    def for_training(self, train_split: str, eval_split: str) -> tuple[Pairs, Pairs]:
        """The pairs to train on, and those to evaluate on."""
        if self.is_slice_of_train(eval_split):
            return self.read(train_split).hold_out()
        if isinstance(self._reader, _TfdsText):
            train, held_out = map(self._reader.prepared.records, (train_split, eval_split))
            if shared := train.shared_with(held_out):
                log.warning(f"{shared:,} pairs of {eval_split} are trained on. See train_split.")
        return self.read(train_split), self.read(eval_split)

    def is_slice_of_train(self, split: str) -> bool:
        return split == "holdout" and split not in self.splits


class _TfdsText:
    def __init__(self, prepared: tfds.Prepared, languages: tuple[str, str]) -> None:
        self.prepared, self.splits, self._languages = prepared, list(prepared.splits), languages
        texts = prepared.features_of("Text")
        if missing := [language for language in languages if language not in texts]:
            raise UserError(
                f"{prepared.name} has no text in {missing[0]!r}, only: {some(texts) or 'none'}. "
                "Check source_lang and target_lang."
            )

    def read(self, split: str) -> Pairs:
        records = self.prepared.records(split)

        def lines() -> Iterator[str]:
            for features in hosts.progress(records, "Reading", len(records)):
                for language in self._languages:
                    yield features[language].bytes_list.value[0].decode(errors="replace")

        files = [file for file, *_ in records.places()]
        return Pairs.cached([cache.stamps(files), records.fingerprint(), self._languages], lines)
