"""Enlarging and mending photos, and filling holes in videos.

A paper's recipe needs `dataset`. Its result is the published one, and has not been rerun here.
"""

from ml_collections import ConfigDict

from vit_jax.core.errors import check_choice
from vit_jax.tasks.common.synthesis import SynthesisTask
from vit_jax.tasks.restoration.task import ReferenceRestoration, Restoration
from vit_jax.tasks.restoration.videos import VideoInpainting


def super_resolution() -> ConfigDict:
    """Enlarge photos `scale` times with IPT, learning from the photos or pairs of `dataset`."""
    return _own_data(Restoration)


def denoise() -> ConfigDict:
    """Remove `noise` from photos with IPT, learning from the photos or pairs of `dataset`."""
    config = _own_data(Restoration)
    config.noise = (30,)
    return config


def derain() -> ConfigDict:
    """Remove rain from photos with IPT, learning from the photos or pairs of `dataset`."""
    config = _own_data(Restoration)
    config.rain = True
    return config


def reference() -> ConfigDict:
    """Enlarge photos with the textures of a sharp reference, with TTSR."""
    return _own_data(ReferenceRestoration)


def inpaint_video() -> ConfigDict:
    """Fill holes in videos with STTN, learning from the videos of `dataset`."""
    return _own_data(VideoInpainting)


def ipt_imagenet() -> ConfigDict:
    """IPT on six jobs at once, on ImageNet's images, on v3-128.

    Chen et al. (2021). The paper's, on Set5 after fine-tuning on each scale: 38.37, 34.81 and
    32.64 dB.
    """
    config = Restoration.default_config()
    config.model.update(name="ipt", remat=True)
    config.augment.update(tiles=1, min_scale=1.0)
    config.resolution = 48
    config.update(scale=(2, 3, 4), noise=(30, 50), rain=True, contrast=0.1, eval_examples=100)
    # The paper draws one job for each of 300 passes, and this run does all six in each.
    config.update(train_size=1_281_167, batch=256, epochs=50, base_lr=5e-5, accum_steps=None)
    config.update(decay_type="steps", decay_at=(2 / 3,), warmup_share=0.0)
    return config


def ttsr_cufed() -> ConfigDict:
    """TTSR on CUFED for 52 epochs, on v3-8. Give it a backbone as `perceptual`.

    Yang et al. (2020). The paper's, with the L1 loss alone: 27.09 dB on CUFED5.
    """
    config = ReferenceRestoration.default_config()
    config.model.name, config.resolution = "ttsr", 40
    config.augment.update(tiles=1)
    config.update(
        train_size=11_871, batch=8, epochs=52, base_lr=1e-4, accum_steps=None, unrelated_share=0.0
    )
    config.update(adversarial=1e-3, critic_from=2 / 52, perceptual_weight=0.01, texture_weight=0.01)
    config.update(decay_type="constant", warmup_share=0.0)
    return config


def sttn_youtube_vos() -> ConfigDict:
    """STTN on YouTube-VOS for 500,000 steps, on v3-8.

    Zeng et al. (2020). The paper's, after fine-tuning on DAVIS: 30.67 dB there.
    """
    config = VideoInpainting.default_config()
    config.model.name, config.resolution = "sttn", (240, 432)
    config.augment.update(min_crop=1.0, recolour=False)
    config.update(
        train_size=3471,
        batch=8,
        total_steps=500_000,
        base_lr=1e-4,
        accum_steps=None,
        eval_examples=20,
    )
    config.update(adversarial=0.01, momentum=0.0, beta2=0.99, grad_norm_clip=0.0)
    config.update(decay_type="steps", decay_at=(0.3, 0.6, 0.9), warmup_share=0.0)
    return config


def _own_data(task: type[SynthesisTask]) -> ConfigDict:
    config = task.default_config()
    config.update(
        batch=None, accum_steps=None, base_lr=None, warmup_share=0.03, beta2=0.99, eval_examples=10
    )
    return config


_OWN = super_resolution, denoise, derain, reference, inpaint_video
RECIPES = {x.__name__: x for x in (*_OWN, ipt_imagenet, ttsr_cufed, sttn_youtube_vos)}


def get_config(recipe: str = "super_resolution") -> ConfigDict:
    check_choice("recipe", recipe, RECIPES)
    return RECIPES[recipe]().lock()
