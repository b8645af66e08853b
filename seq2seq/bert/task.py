"""What pretraining and fine-tuning share: from `init` or a new vocabulary to a model."""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jax import Array
from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from seq2seq.bert import weights
from seq2seq.bert.description import Description, Stored, initial_variables
from seq2seq.data import splits
from seq2seq.data.masking import SHORTEST_ROW
from seq2seq.models import registry
from vit_jax.core.errors import UserError, check_choice, check_count
from vit_jax.core.log import log
from vit_jax.core.trees import Variables
from vit_jax.data.leaks import Past
from vit_jax.data.sources.tfds import for_any_directory
from vit_jax.data.text.wordpiece import SPECIALS, WordPiece
from vit_jax.training.config import (
    drop_remote_init,
    is_stated,
    require_exact_fields,
    trainer_config,
)
from vit_jax.training.task import Task
from vit_jax.weights.adapt import log_report
from vit_jax.weights.stored import Arrays


def bert_config(task: str) -> ConfigDict:
    """The trainer's fields and the shared ones. With `init`, the vocabulary is its own."""
    config = trainer_config(task)
    config.dataset = placeholder(str)
    config.train_split = placeholder(str)
    config.eval_split = placeholder(str)
    config.max_length = 128
    config.vocab_size = 30_522
    config.lowercase = True
    config.model = ConfigDict(dict(name=placeholder(str)))
    config.init = placeholder(str)
    return config


class BertTask(Task):
    """
    Attributes:
      known: the checkpoint's description on a resume, or that of `init`, if there is one.
      description: what every checkpoint of this run says of the model.
    """

    description: Description

    def __init__(self, config: ConfigDict, saved: Mapping[str, Any] | None = None) -> None:
        super().__init__(config, saved)
        self.check_given()
        if not config.dataset:
            raise UserError("The config has no dataset. Add --config.dataset=...")
        self.open_data()
        init = weights.read_source(config.init) if config.init and not saved else None
        self._resolve(Description.from_json(saved) if saved else init and init.description)
        self.description = self.encode_data()
        config.dataset = for_any_directory(config.dataset)
        self.model = self.description.create_model(config.dtype)
        self._pretrained = self._adapt(init) if init else {}

    @classmethod
    def for_plan(cls, config: ConfigDict) -> Task:
        task = cls.__new__(cls)
        Task.__init__(task, config)
        task.check_given()
        drop_remote_init(config, "bert_base")
        if not is_stated(config, "train_size"):
            return cls(config)
        task._resolve(weights.read_source(config.init).description if config.init else None)
        blanks = [*SPECIALS, *map(str, range(config.vocab_size - len(SPECIALS)))]
        vocabulary = task.known.vocabulary if task.known else WordPiece.of_pieces(blanks, "")
        task.description = task.planned(task.describe(vocabulary))
        task.model = task.description.create_model(config.dtype)
        return task

    def check_given(self) -> None:
        """Before any data or weights are read."""
        config = self.config
        require_exact_fields(config, self.default_config())
        if not config.init and not config.model.name:
            raise UserError(
                "The config names no weights to start from. Add --config.init=SOURCE, such as "
                "google-bert/bert-base-uncased, or --config.model.name=bert_tiny to start afresh."
            )
        if config.model.name:
            check_choice("BERT", config.model.name, registry.BERTS)
        check_count("max_length", config.max_length, least=SHORTEST_ROW)
        check_count("vocab_size", config.vocab_size, least=2 * len(SPECIALS))

    @abc.abstractmethod
    def open_data(self) -> None:
        """As far as that goes without a vocabulary, so that a mistake shows before a download."""

    @abc.abstractmethod
    def encode_data(self) -> Description: ...

    def divide(self, data: splits.Reader) -> tuple[Any, Any, dict[str, Any]]:
        """The examples to train on and to evaluate on, and what a description says of them."""
        past = Past.of(self.saved, self.known.memory if self.known else None)
        train, checked = splits.for_run(data, self.config, past)
        self.seen, columns = checked.seen, data.summary({}).columns
        about = dict(data_fingerprint=checked.fingerprint, memory=checked.memory, columns=columns)
        return train, checked.scored, about

    def planned(self, description: Description) -> Description:
        """Stands in for `encode_data` in a plan without data."""
        return description

    def choose_vocabulary(self, lines: Callable[[], Iterable[str]]) -> WordPiece:
        if self.known:
            return self.known.vocabulary
        size = self.config.vocab_size
        vocabulary = WordPiece.train(lines, size, self.config.lowercase)
        if len(vocabulary) < size:
            log.info(f"The text gives {len(vocabulary):,} pieces, of the {size:,} of vocab_size.")
        return vocabulary

    def describe(self, vocabulary: WordPiece, **more: Any) -> Description:
        config, size = self.config, self.known.vocab_size if self.known else len(vocabulary)
        options = {key: value for key, value in config.model.items() if key != "name"}
        options["pad_id"] = vocabulary.pad
        bare = Description(config.model.name, options, size, vocabulary, config.max_length)
        return dataclasses.replace(bare, **more)

    def init(self, key: Array) -> Variables:
        return initial_variables(self.model, key)

    def pretrained(self) -> Arrays:
        arrays, self._pretrained = self._pretrained, {}  # The host's copy is needed only once.
        return arrays

    def metadata(self) -> dict[str, Any]:
        return self.description.to_json()

    def _resolve(self, known: Description | None) -> None:
        config, self.known = self.config, known
        options = registry.resolve_config(config, known)
        most = registry.create_model(config.model.name, 1, **options).max_positions
        if config.max_length > most:
            raise UserError(f"max_length ({config.max_length}) exceeds the {most} positions.")

    def _adapt(self, init: Stored) -> Arrays:
        keep_head = init.description.targets == self.description.targets
        arrays, report = weights.adapt(init, self.model, keep_head=keep_head)
        log_report(init.source, self.description.model, report)
        return arrays
