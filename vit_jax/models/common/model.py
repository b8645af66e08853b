"""The base of every model: a Flax module with checked fields, which says what it is."""

from collections.abc import Mapping
from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp

from vit_jax.core.errors import UserError
from vit_jax.core.fields import Whole, check_fields
from vit_jax.data.input_format import InputFormat
from vit_jax.layers.roles import Roles
from vit_jax.weights.adapt import Adaptation

InputShape = tuple[int, ...] | Mapping[str, tuple[int, ...]]  # Of one example.
Options = Mapping[str, Any]


class Model(nn.Module):
    """Its fields with plain defaults are its options, which a config sets as `model.NAME`.

    Attributes:
      takes: the kinds of input that it reads, such as "image"; empty for any.
      gives: what its output is, such as "classes". A task that needs another kind refuses it.
      class_layers: the parts that depend on the classes, and so start afresh when those change.
      new_head_options: the options that go back to these values when the classes change.
      training_options: like the dropout rates, these do not change what a trained model computes.
      exact_input: trained weights fit only the size of input that they were trained on.
      sized_by_source: stored weights decide all options but those of training, whatever is given.
      free_options: further exceptions to that.
      dtype: the type to compute in. Weights are float32.
    """

    takes: ClassVar[tuple[str, ...]] = ()
    gives: ClassVar[str | None] = None
    class_layers: ClassVar[tuple[str, ...]] = ("head",)
    new_head_options: ClassVar[Options] = {}
    training_options: ClassVar[set[str]] = {"drop_path", "head_bias", "init_std", "remat", "scan"}
    exact_input: ClassVar[bool] = False
    sized_by_source: ClassVar[bool] = False
    free_options: ClassVar[set[str]] = set()
    usual_shape: ClassVar[tuple[int, ...]] = (224, 224, 3)  # Of the input that sizes are given for.

    num_classes: Whole = 0
    dtype: Any = jnp.float32

    def roles(self) -> Roles:
        return Roles()

    def adapt(self, fit: Adaptation) -> None:
        """Says how stored weights with other options are to be fitted to this model."""

    @nn.nowrap
    def check(self) -> None:
        """Refuses options that do not go together. Each alone has been checked already."""

    @classmethod
    def check_source(cls, source: type["Model"], name: str) -> None:
        """Refuses to start from the weights of the model `name`, whose class is `source`."""

    @staticmethod
    def example_inputs(shape: Any) -> tuple[Any, ...]:
        """The arguments to initialise it with, for inputs of that shape."""
        return (zeros(shape),)

    @staticmethod
    def options_at(options: Options, old: tuple[int, int], new: tuple[int, int]) -> Options:
        """Those of `options` that change when trained weights go to another resolution."""
        return {}

    @staticmethod
    def options_for(input_format: InputFormat) -> Options:
        """The options that the kind of input decides."""
        return {}

    def __post_init__(self) -> None:
        check_fields(self)
        self.check()
        super().__post_init__()


def zeros(shape: InputShape) -> Any:
    """A batch of one example, all zeros."""
    if isinstance(shape, Mapping):
        return {name: zeros(each) for name, each in shape.items()}
    return jnp.zeros((1, *shape))


def check_heads(heads: int, width: int) -> None:
    if width % heads:
        raise UserError(f"heads ({heads}) must divide width ({width}).")
