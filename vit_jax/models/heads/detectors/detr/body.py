"""What DETR and its kin share: learned queries read a Transformer's view of the last map."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

from vit_jax.core.errors import UserError
from vit_jax.core.fields import Count
from vit_jax.layers.block import Visibility
from vit_jax.layers.boxes.geometry import to_corners
from vit_jax.layers.boxes.grid import in_a_row
from vit_jax.layers.encoder import Encoder
from vit_jax.models.heads.detectors.base import Targets
from vit_jax.models.heads.detectors.detr.positions import cell_positions, real_cells
from vit_jax.models.heads.detectors.losses import labels_of
from vit_jax.models.heads.detectors.parts import BoxLayers, convolved, last_layer, layer_norm
from vit_jax.models.heads.detectors.sets import Guesses, SetDetector
from vit_jax.weights.adapt import Adaptation

_NO_OBJECT = 0.1  # Its weight in the cross-entropy.


class DetrBody(SetDetector):
    """Its last logit stands for no object.

    That one has a layer of its own, which is kept when the classes change. So a trained model goes
    on finding objects while it learns their new names.

    Attributes:
      placed_values: also add the positions to the encoder's input. The paper's model gives them to
        no value, and takes many epochs to learn where the things are that it attends to.
    """

    class_weight = 1.0
    cpu_side = 320
    usual_rate = 2e-4
    small_options = dict(detector_width=128, detector_heads=4, detector_mlp_dim=256)  # noqa: RUF012
    small_options |= dict(encoder_depth=1, decoder_depth=3)

    encoder_depth: Count = 6
    placed_values: bool = False

    def query_table(self) -> Array:
        return self.param(
            "query_table", nn.initializers.normal(1), (self.queries, self.detector_width)
        )

    def project(self, last: Array) -> Array:
        return convolved(self.normed(last, "map_norm"), self.detector_width, 1, "projection")

    def encode(self, x: Array, images: Array, sizes: Array, train: bool) -> Visibility:
        """What the decoder sees of the projected map `x`."""
        positions, is_real = cell_positions(x, real_cells(x, images, sizes))
        return self.encode_tokens(in_a_row([x]), positions, is_real, train)

    def encode_tokens(self, x: Array, positions: Array, is_real: Array, train: bool) -> Visibility:
        mask = is_real[:, None, None]
        encoder = Encoder(self.encoder_depth, self.block_fields(), name="encoder")
        x += positions.astype(x.dtype) if self.placed_values else 0
        x = encoder(x, Visibility(mask, positions=positions), train=train)
        return Visibility(context=x, context_mask=mask, context_positions=positions)

    def answer(self, queries: Array, seen: Visibility, train: bool) -> Array:
        """[N, L, Q, D]: the queries after each block. They start as zeros with their positions."""
        decoder = Encoder(self.decoder_depth, self.block_fields(), name="decoder")
        start, seen = jnp.zeros(queries.shape, self.dtype), seen._replace(positions=queries)
        return layer_norm(jnp.stack(decoder.every_output(start, seen, train=train), 1), "norm")

    def guess(self, tokens: Array) -> Guesses:
        classes = last_layer(max(self.num_classes, 1), "classifier")(tokens)
        logits = jnp.concatenate([classes, last_layer(1, "no_object")(tokens)], -1)
        return Guesses(
            logits, to_corners(nn.sigmoid(BoxLayers((0, 0, -1, -1), name="box")(tokens)))
        )

    @nn.nowrap
    def scores(self, logits: Array) -> Array:
        """Each query names only its likeliest class."""
        chances = jax.nn.softmax(logits)[..., :-1]
        return chances * jax.nn.one_hot(chances.argmax(-1), chances.shape[-1])

    @nn.nowrap
    def class_cost(self, logits: Array) -> Array:
        return -jax.nn.softmax(logits)

    @nn.nowrap
    def class_loss(self, logits: Array, owners: Array, own: Targets) -> Array:
        labels = labels_of(owners, own.labels, logits.shape[-1] - 1)
        each = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        usual = _NO_OBJECT * len(logits) + (1 - _NO_OBJECT) * own.usual["objects"]
        return (each * jnp.where(owners >= 0, 1, _NO_OBJECT)).sum() / usual

    def adapt(self, fit: Adaptation) -> None:
        super().adapt(fit)
        fit.allow("crop_*", "mask_head", "map_norm_*")

    @nn.nowrap
    def check(self) -> None:
        super().check()
        check_waves(self.detector_width)


def check_waves(width: int) -> None:
    if width % 4:
        raise UserError(f"detector_width must be a multiple of 4, not {width}.")
