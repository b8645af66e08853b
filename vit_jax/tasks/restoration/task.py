"""IPT and TTSR, as tasks for the shared trainer. `resolution` is that of a damaged tile."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from PIL import Image

from vit_jax.core.errors import UserError
from vit_jax.core.fields import Amount, Count, Fields, Rate, Several, checked
from vit_jax.core.log import log
from vit_jax.core.trees import Variables
from vit_jax.data.columns import Columns
from vit_jax.data.dataset import Dataset
from vit_jax.data.image.decoding import decode
from vit_jax.data.loader import Batch
from vit_jax.data.restoration import reading, tiles
from vit_jax.data.restoration.damage import Job, bicubic
from vit_jax.data.restoration.references import Reference
from vit_jax.layers.directions import unit
from vit_jax.tasks.common.adversarial import AdversarialTask, Made, mean_error
from vit_jax.tasks.common.pictures import in_a_grid
from vit_jax.tasks.common.synthesis import SynthesisTask
from vit_jax.tasks.common.terms import as_loss
from vit_jax.tasks.restoration.photos import IptPredictor, TtsrPredictor
from vit_jax.training.task import Loss, register_task
from vit_jax.weights.description import Description

UNUSED = ("num_classes", "columns.label", "preprocess.crop_fraction", "preprocess.interpolation")


def _beside_its_partner(picture: Image.Image, label: Any, data: Any) -> Image.Image:
    return in_a_grid([picture, decode(label)]) if isinstance(label, str) else picture


@register_task("restoration")
class Restoration(SynthesisTask):
    """For each job, its batches hold `input` and `target` [K, H, W, C]: K tiles of one photo."""

    class Config(SynthesisTask.Config, without=UNUSED):
        best_metric: str | None = "psnr"
        augment: Fields = tiles.TileAugmentation()
        # The enlargements to learn. With no job at all: those of `init`, or 2.
        scale: Several[Count] = ()
        noise: Several[Count] = ()  # The deviations of the noise to remove, for pixels up to 255.
        rain: bool = False  # Learn to remove streaks of rain.
        contrast: Amount = 0.0  # The weight of a loss that makes the tokens of one tile alike.

    Predictor = IptPredictor
    recipe = "restore:super_resolution"
    draw_label = staticmethod(_beside_its_partner)
    family, cpu_size, cpu_macs, rates = "ipt", (24, 24), 3.2e12, (2e-3, 5e-5)
    train: Any

    def open_data(self) -> Dataset:
        config, columns = self.config, Columns.of_run(self.config, self.saved)
        return reading.open_photos(
            self.given_dataset(),
            config.tfds_data_dir,
            columns,
            reading.DAMAGED,
            self._several("scale"),
        )

    def new_description(self, **fields: Any) -> Description:
        config, scales = self.config, self._several("scale")
        jobs = [
            *(f"x{x}" for x in scales),
            *(f"noise{x}" for x in self._several("noise")),
            *["rain"] * config.rain,
        ]
        if self.data and self.data.layout == "pairs":
            if scales not in ((), (found := self.train.scale(),)):
                raise UserError(f"The pairs differ {found} times in size. Leave scale unset.")
            jobs = [f"x{found}"]
            log.info(f"The pairs show the damage, so none is added. The job is x{found}.")
        elif 1 in scales:
            raise UserError(
                "A scale of 1 needs pairs. To remove noise, take --config=restore:denoise."
            )
        if jobs:
            self.default_options(jobs=tuple(dict.fromkeys(jobs)))
        self.whole_batch = config.contrast > 0
        return super().new_description(**fields)

    def count_macs(self) -> int:
        return super().count_macs() * self.augment.tiles

    def as_row(self, example: tuple[Any, Any], rng: np.random.Generator) -> Batch:
        (item, partner), size, row = example, self.preprocessing.resolution, {}
        good = tiles.pixels_of(item, self.preprocessing)
        for job in map(Job.named, self.model.jobs):
            if isinstance(partner, str):
                pair = tiles.aligned(
                    good, tiles.pixels_of(partner, self.preprocessing), job.scale, partner
                )
                cuts = [
                    tiles.from_pair(*pair, size, self.augment, rng)
                    for _ in range(self.augment.tiles)
                ]
            else:
                shrunk = tiles.shrunk_at_random(good, self.augment, rng)
                cuts = [
                    tiles.from_good(shrunk, job, size, self.augment, rng)
                    for _ in range(self.augment.tiles)
                ]
            row[job.name] = dict(
                zip(("input", "target"), map(np.stack, zip(*cuts, strict=True)), strict=True)
            )
        return row

    def largest_batch(self) -> Batch:
        small = np.zeros((1, self.augment.tiles, *self.preprocessing.shape), np.uint8)
        scales = {name: Job.named(name).scale for name in self.model.jobs}
        return {
            k: {"input": small, "target": small.repeat(x, 2).repeat(x, 3)}
            for k, x in scales.items()
        }

    def loss(self, variables: Variables, batch: Batch, key: Array) -> Loss:
        flat = jax.tree.map(
            lambda x: self.preprocessing.normalize(x.reshape(-1, *x.shape[2:])), batch
        )
        inputs, (key, pairing) = {job: x["input"] for job, x in flat.items()}, jax.random.split(key)

        def restore(model: Any, inputs: Any, train: bool) -> Any:
            restored, tokens = model.restore(inputs, train)
            return restored, tokens.reshape(-1, len(inputs), *tokens.shape[1:])

        (restored, tokens), collections = self.apply(variables, inputs, key=key, method=restore)
        terms = {f"{job}_loss": mean_error(x, flat[job]["target"]) for job, x in restored.items()}
        if self.config.contrast:
            shift = jax.random.randint(pairing, (), 1, max(tokens.shape[2], 2))
            terms["contrast_loss"] = self.config.contrast * contrast_loss(tokens, shift)
        return as_loss(terms, collections)

    def _several(self, field: str) -> tuple[int, ...]:
        return checked(field, self.config[field], Several[Count])


def contrast_loss(tokens: Array, shift: Any) -> Array:
    """[N], from [N, J, T, D]: each token must pick out its own tile's, `shift` places away."""
    own = unit(tokens)
    cosines = jnp.einsum("njtd,mjtd->jtnm", own, jnp.roll(own, shift, 2))
    labels = jnp.broadcast_to(jnp.arange(len(own)), cosines.shape[:-1])
    return optax.softmax_cross_entropy_with_integer_labels(cosines, labels).mean((0, 1))


@register_task("reference_restoration")
class ReferenceRestoration(AdversarialTask):
    """Its batches hold `input`, `target` and `reference` [K, H, W, C]: K tiles of one photo."""

    class Config(AdversarialTask.Config, without=UNUSED):
        best_metric: str | None = "psnr"
        augment: Fields = tiles.TileAugmentation()
        scale: Count | None = None  # The enlargement: 2 or 4. None: that of `init`, or 4.
        unrelated_share: Rate = 0.25  # Of the tiles, those that get a reference of no use.
        texture_weight: Amount = 0.0  # Of a loss that keeps the result near the textures it took.

    Predictor = TtsrPredictor
    recipe = "restore:reference"
    draw_label = staticmethod(_beside_its_partner)
    family, cpu_size, cpu_macs, rates = "ttsr", (12, 12), 1.2e12, (2e-3, 1e-4)
    wasserstein = True

    def open_data(self) -> Dataset:
        columns = Columns.of_run(self.config, self.saved)
        return reading.open_photos(
            self.given_dataset(), self.config.tfds_data_dir, columns, reading.REFERENCES
        )

    def new_description(self, **fields: Any) -> Description:
        if self.config.scale:
            self.default_options(scale=self.config.scale)
        return super().new_description(**fields)

    def count_macs(self) -> int:
        return super().count_macs() * self.augment.tiles

    def as_row(self, example: tuple[Any, Any], rng: np.random.Generator) -> Batch:
        (item, partner), view, augment = example, self.preprocessing, self.augment
        scale, margin = self.model.scale, self.model.reference_margin
        good, window, rows = (
            tiles.pixels_of(item, view),
            scale * np.add(view.resolution, 2 * margin),
            [],
        )
        if isinstance(partner, str):
            given = Reference(tiles.pixels_of(partner, view), view.resolution, scale, margin)
        else:
            good, given = tiles.shrunk_at_random(good, augment, rng), None
        for _ in range(augment.tiles):
            small, target, centre = tiles.cut_and_damaged(
                good, Job.named(f"x{scale}"), view.resolution, rng
            )
            if (
                chance := rng.random() / (self.config.unrelated_share or 1e-9)
            ) < 0.3:  # As without one.
                reference = tiles.at_least(bicubic(small, target.shape[:2]), window)
            elif chance < 1:
                reference = tiles.another_view(
                    good[::-1], rng.uniform(0, good.shape[:2]), window, rng
                )
            else:
                reference = (
                    given.window(small) if given else tiles.another_view(good, centre, window, rng)
                )
            step = -1 if augment.flip and rng.random() < 0.5 else 1
            turns = rng.integers(4) if augment.turn and len({*view.resolution}) == 1 else 0
            rows.append([np.rot90(x[:, ::step], turns) for x in (small, target, reference)])
        return dict(
            zip(
                ("input", "target", "reference"),
                map(np.stack, zip(*rows, strict=True)),
                strict=True,
            )
        )

    def make(self, variables: Variables, batch: Batch, key: Array) -> Made:
        flat = {
            k: self.preprocessing.normalize(x.reshape(-1, *x.shape[2:])) for k, x in batch.items()
        }
        (fake, taken), collections = self.apply(
            variables, flat["input"], flat["reference"], key=key, method="enlarge"
        )
        terms = {"pixel_loss": mean_error(fake, flat["target"])}
        if self.config.texture_weight:
            held, taken = jax.lax.stop_gradient((variables, taken))
            pairs = zip(self.model.apply(held, fake, method="textures"), taken, strict=True)
            errors = jnp.stack([jnp.square(jnp.float32(a - b)).mean((1, 2, 3)) for a, b in pairs])
            terms["texture_loss"] = self.config.texture_weight * errors.mean(0)
        return Made(flat["target"], fake, terms, collections)
