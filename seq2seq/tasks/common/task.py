"""The base of the tasks on text."""

from typing import Any

from seq2seq.data import splits
from vit_jax.core.errors import UserError
from vit_jax.core.registry import import_all
from vit_jax.data.leaks import Past
from vit_jax.models.common.registry import find_model
from vit_jax.tasks.common.task import ModelTask
from vit_jax.weights.description import Description

import_all("seq2seq.models")


class TextTask(ModelTask):
    """With `init`, the model and the vocabulary are its own."""

    input_format = None

    def is_stated(self) -> bool:
        return self.has_fields("train_size")

    def choose_model(self) -> str:
        """That of `init`, unless the config names one that is built on it."""
        name, earlier = self.config.model.name, self.earlier
        adds = (
            name and earlier and find_model(earlier.model).kind in find_model(name).kind.__mro__[1:]
        )
        return earlier.model if earlier and not adds else name

    def new_description(self, **fields: Any) -> Description:
        """Call it before the data is read, since it checks the model's options."""
        description = super().new_description(**fields)
        most = find_model(description.model).create(description.options, "float32").max_positions
        if self.config.max_length > most:
            raise UserError(
                f"max_length ({self.config.max_length}) exceeds model.max_positions ({most})."
            )
        return description

    def divide(self, data: splits.Reader) -> tuple[Any, Any, dict[str, Any]]:
        """The examples to train on and to evaluate on, and what a description says of them."""
        past = Past.of(self.saved, self.earlier.memory if self.earlier else None)
        train, found = splits.for_run(data, self.config, past)
        self.seen, columns = found.seen, data.summary({}).columns
        about = dict(data_fingerprint=found.fingerprint, memory=found.memory, columns=columns)
        return train, found.scored, about
