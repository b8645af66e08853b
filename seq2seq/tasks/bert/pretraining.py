"""Masked-token and next-sentence prediction, as a task for the shared trainer."""

from collections.abc import Mapping
from typing import Any

import grain
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from seq2seq.data import splits
from seq2seq.data.documents import Documents, DocumentSet
from seq2seq.data.masking import MaskedPairs, Masking
from seq2seq.data.plain_text import choose_split, find_splits
from seq2seq.models.bert.extras import BertExtras
from seq2seq.tasks.bert import scoring
from seq2seq.tasks.bert.task import BertTask
from vit_jax.core.errors import UserError
from vit_jax.core.log import log
from vit_jax.core.trees import Variables
from vit_jax.data.loader import Batch, training_batches
from vit_jax.data.names import split_name
from vit_jax.data.sources.places import locate
from vit_jax.data.sources.tfds import is_tfds
from vit_jax.data.summary import Inspection
from vit_jax.data.text.wordpiece import WordPiece
from vit_jax.io.files import files_in
from vit_jax.io.text_files import suffix_of
from vit_jax.training.config import set_unset
from vit_jax.training.task import Loss, register_task

_MOST_UNKNOWN = 0.05


@register_task("masked_text")
class Pretraining(BertTask):
    class Config(BertTask.Config):
        best_metric: str | None = "-token_loss"
        masking: Masking = Masking()

    recipe = "bert:pretrain"
    unit = "pairs"

    @classmethod
    def suits(cls, dataset: str, fields: Mapping[str, Any]) -> float:
        if is_tfds(dataset):
            return 0
        files = files_in(path) if (path := locate(dataset, "")).is_dir() else [path]
        return 2 * all(suffix_of(file) in (".txt", ".tokens", ".raw", ".md", "") for file in files)

    @classmethod
    def inspect(cls, config: ConfigDict) -> Inspection:
        texts = find_splits(config.dataset)
        sample = next(iter(texts.values())).sample
        vocabulary = WordPiece.train(sample, config.vocab_size, config.lowercase)

        def text_of(documents: Documents, index: int) -> str:
            start, stop = documents.bounds[index : index + 2]
            pieces = (vocabulary.pieces[n] for n in documents.ids[start:stop][:100])
            return " ".join(pieces).replace(" ##", "")

        return splits.inspect(DocumentSet(config.dataset, texts, vocabulary), text_of, lambda _: ())

    def check_given(self) -> None:
        super().check_given()
        self.masking = Masking(**self.config.masking)

    def open_data(self) -> Any:
        config, self._splits = self.config, find_splits(self.given_dataset())
        set_unset(config, train_split="train")
        has_own = "val" in self._splits and split_name(config.train_split) != "val"
        set_unset(config, eval_split="val" if has_own else "holdout")
        self._text = choose_split(self._splits, config.train_split)
        if config.eval_split != "holdout":
            choose_split(self._splits, config.eval_split)
        return self._splits

    def encode_data(self) -> tuple[BertExtras, dict[str, Any]]:
        config, vocabulary = self.config, self.choose_vocabulary(self._text.sample)
        documents = DocumentSet(config.dataset, self._splits, vocabulary)
        train, self.held_out, about = self.divide(documents)
        sample = train.ids[:: len(train.ids) // 10**5 + 1]
        if (unknown := np.mean(sample == vocabulary.unknown)) > _MOST_UNKNOWN:
            raise UserError(
                f"{unknown:.0%} of the training tokens are words that the vocabulary cannot spell. "
                f"{'Train without init' if self.start else 'Raise vocab_size'}."
            )
        self.train = MaskedPairs(train, vocabulary, config.max_length, self.masking)
        if not self.saved:
            config.train_size = len(self.train)
            log.info(f"{train.tokens:,} tokens in {len(train.bounds) - 1:,} documents.")
        return self.extras(vocabulary), about

    def batches(self) -> grain.MapDataset[Batch]:
        config = self.config
        return training_batches(self.train, self.train.draw, batch=config.batch, seed=config.seed)

    def largest_batch(self) -> Batch:
        vocabulary = self.text.vocabulary
        row = vocabulary.pack([[], []], self.config.max_length)
        row |= self.masking(row["ids"], vocabulary, np.random.default_rng(0))
        return {name: x[None] for name, x in {**row, "is_random": np.zeros((), np.int32)}.items()}

    def prepare(self, batch: Batch, key: Array) -> Batch:
        """Tokens are averaged over the whole batch, however it is divided afterwards."""
        chosen = batch["chosen"]
        return {**batch, "token_weight": jnp.full(len(chosen), len(chosen) / chosen.sum().clip(1))}

    def loss(self, variables: Variables, batch: Batch, key: Array) -> Loss:
        inputs = batch["ids"], batch["segments"], batch["positions"]
        logits, collections = self.apply(variables, *inputs, key=key)
        means = scoring.pretraining_means(logits, batch, self.text.vocabulary.mask)
        losses = means["token_loss"].total * batch["token_weight"] + means["next_loss"].total
        shown = {name: means[name] for name in ("token_loss", "next_loss", "next_accuracy")}
        sums = jax.tree.map(lambda x: x.sum(dtype="float32"), shown)
        return Loss(losses.sum(), len(losses), sums, collections)

    def evaluators(self) -> list[Any]:
        if len(self.held_out) < 2:
            log.warning(f"{self.config.dataset} has too few documents to hold any out.")
            return []
        pairs = MaskedPairs(self.held_out, self.text.vocabulary, self.config.max_length)
        return [scoring.pretraining_evaluator(self.model, pairs, self.config.batch_eval)]
