"""The pixels that the central unit of each layer depends on (Luo et al., 2016)."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from vit_jax.analysis import probing, samples
from vit_jax.analysis.results import Result
from vit_jax.core import figures
from vit_jax.core.errors import UserError
from vit_jax.core.trees import Variables
from vit_jax.runtime.compiling import jit_exact
from vit_jax.tasks.common.pretrained import Pretrained

_FAINTEST = 1e-3


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ReceptiveFields(Result):
    """
    Attributes:
      fields: [layers, H, W], the mean size of the gradient at each pixel, with a sum of 1.
      radii: [layers], the root mean square distance from a field's own centre, in pixels.
    """

    count: int
    layers: list[str]
    radii: np.ndarray
    fields: np.ndarray

    def summary(self) -> str:
        first, last = self.radii[[0, -1]]
        return f"a radius of {first:.0f} px in the first layer, and {last:.0f} px in the last"

    def plot(self) -> Figure:
        title = f"{self.model}: effective receptive fields, {self.count} images"
        columns = 8 if len(self.layers) > 12 else 6
        figure, panels = figures.panels(len(self.layers), columns, 1.3, title)
        for index, (axes, field) in enumerate(zip(panels, self.fields, strict=True)):
            shares = np.maximum(field / (field.max() or 1), _FAINTEST)
            shown = axes.imshow(shares, "inferno", norm=LogNorm(_FAINTEST, 1))
            axes.set_title(f"{index}: {self.radii[index]:.0f} px", size=10)
        figure.colorbar(shown, ax=panels, label="Gradient, as a share of its peak")
        figure.supxlabel("Above each: the layer, and the field's radius", size=10)
        return figure


def receptive_fields(
    net: Pretrained,
    images: samples.Given,
    *,
    count: int | None = 32,
    split: str | None = None,
    batch: int | None = None,
) -> ReceptiveFields:
    """The absolute gradient of each block's central unit with respect to the image.

    Its channels are added up with random signs, so that each counts and none cancels another.
    """
    samples.require_images(net, "A receptive field")
    names: list[str] = []

    def centres(variables: Variables, inputs: jax.Array, numbers: jax.Array) -> jax.Array:
        """[layers], each summed over the batch, whose images have those `numbers`."""
        layers = probing.blocks(probing.run(net, variables, inputs)[0])
        maps = {layer.name: x for layer in layers if (x := layer.as_map()) is not None}
        if not maps:
            raise UserError(f"The units of this {net.description.model} have no place in an image.")
        names[:] = maps
        units = (x[:, x.shape[1] // 2, x.shape[2] // 2] for x in maps.values())
        return jnp.stack([(x * _signs(numbers, x.shape[-1])).sum() for x in units])

    @jit_exact
    def forward(variables: Variables, views: Any, numbers: Any) -> Any:
        inputs = net.preprocess.normalize(views)
        return jax.vjp(lambda x: centres(variables, x, numbers), inputs)[1]

    @jit_exact
    def gradient(backward: Any, chosen: Any, mask: Any) -> jax.Array:
        return (abs(backward(chosen)[0]).sum(-1) * mask[:, None, None]).sum(0)

    sample = samples.unlabelled(net, images, count, split)
    total: Any = 0.0
    batches = sample.batches(net, batch=batch, title="Gradients")
    for index, each in enumerate(batches):
        numbers = index * len(each["mask"]) + np.arange(len(each["mask"]))
        backward = forward(net.variables, each["views"][0], numbers)
        # Not `lax.map`: within a loop, a CPU's convolutions have far slower gradients.
        layers = np.eye(len(names), dtype=np.float32)
        total += np.array([gradient(backward, chosen, each["mask"]) for chosen in layers], float)
    fields = total / np.maximum(total.sum((1, 2), keepdims=True), np.finfo(float).tiny)
    radii = np.array([radius(field) for field in fields])
    model = net.description.model
    return ReceptiveFields(model, len(sample), names, radii, fields.astype(np.float32))


def radius(field: np.ndarray) -> float:
    """The root mean square distance from the centre of `field` [H, W], whose sum is 1."""
    places = np.indices(field.shape)
    offsets = places - (places * field).sum((1, 2), keepdims=True)
    return float(np.sqrt((offsets**2 * field).sum()))


def _signs(numbers: jax.Array, channels: int) -> jax.Array:
    return jax.vmap(lambda n: jax.random.rademacher(jax.random.key(n), (channels,)))(numbers)
