"""The Perceiver, from scratch.

A paper's recipe needs `dataset`. Its result is the published one (Jaegle et al., 2021): none has
been rerun here, and docs/recipes.md says which values are unchecked.
"""

from ml_collections import ConfigDict

from vit_jax.core.errors import check_choice
from vit_jax.tasks.classification.signals import (
    AudioClassification,
    AudioVideoClassification,
    PointClassification,
)
from vit_jax.tasks.classification.task import Classification


def audio() -> ConfigDict:
    """A small Perceiver on the spectrograms of the recordings in `dataset`, for a laptop.

    The rate and the length of the window suit the data. With `audio.mels=0` it hears raw samples.
    """
    config = _laptop(AudioClassification.default_config(), steps=2000)
    config.model.update(spectrogram_patch=(3, 0), bands=8)
    config.augment.update(speed=0.15, shift=0.08, time_mask=0.15, band_mask=0.15)
    return config


def points() -> ConfigDict:
    """A small Perceiver on the upright point clouds in `dataset`, for a laptop."""
    config = _laptop(PointClassification.default_config(), steps=1500)
    config.model.update(bands=6, max_resolution=12)
    config.augment.update(rotation=10.0, scale=0.15, jitter=0.01, drop=0.3)
    return config


def images() -> ConfigDict:
    """A small Perceiver on single pixels, for a laptop. The default data is Fashion-MNIST."""
    config = _laptop(Classification.default_config(), steps=2500)
    config.dataset = "/usr/share/datasets/fashion-mnist"
    config.model.update(bands=6)
    config.update(batch=64, label_smoothing=0.0)
    return config


def audio_video() -> ConfigDict:
    """A small Perceiver on the videos in `dataset` and their sound, for a laptop."""
    config = _laptop(AudioVideoClassification.default_config(), steps=2000)
    config.model.update(spectrogram_patch=(3, 0), bands=8, modality_dropout=(0.2, 0.0))
    config.update(resolution=64, frames=8, views="1x1", batch=16)
    config.augment.crop_shares = (0.75, 1.0)
    return config


def imagenet() -> ConfigDict:
    """The Perceiver of 44.9M parameters on ImageNet's pixels, on v3-128. The paper's: 78.0%."""
    config = _paper(Classification.default_config(), rate=4e-3)
    config.update(num_classes=1000, train_size=1_281_167, resolution=224, epochs=120.0)
    config.update(decay_type="steps", decay_at=(0.7, 0.85, 0.95), weight_decay=0.1)
    config.preprocess.update(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
    config.preprocess.update(crop_fraction=0.875, interpolation="bicubic")
    config.augment.update(
        min_crop_area=0.08, flip=True, randaugment_ops=4, randaugment_magnitude=5.0
    )
    return config


def audioset() -> ConfigDict:
    """The Perceiver on AudioSet's video and raw sound, on v3-128. The paper's: 43.5 mAP."""
    config = _paper(AudioVideoClassification.default_config(), rate=3e-4)
    config.model.update(cross_attends=2, depth=8, share=False, modality_dropout=(0.3, 0.0))
    config.update(num_classes=527, loss="sigmoid", best_metric="map", epochs=100.0, batch_eval=128)
    config.update(resolution=224, frames=32, stride=1, fps=25.0, views="16x1")
    config.audio.update(rate=48_000, seconds=1.28, mels=0)
    config.preprocess.crop_fraction = 0.875
    config.augment.update(min_crop_area=0.3, flip=True)
    return config


def modelnet40() -> ConfigDict:
    """The Perceiver on 2,000 points of each ModelNet40 shape, on v3-32. The paper's: 85.7%."""
    config = _paper(PointClassification.default_config(), rate=1e-3)
    config.model.update(cross_attends=2, max_resolution=2240)  # Frequencies up to 1120.
    config.update(num_classes=40, train_size=9843, points=2000, total_steps=50_000)
    config.decay_type = "constant"
    config.augment.scale = 0.01
    return config


def _laptop(config: ConfigDict, steps: int) -> ConfigDict:
    config.model.update(name="perceiver", latents=16, width=64, cross_attends=2, depth=1)
    config.model.update(heads=4, cross_heads=4, cross_width=64, mlp_ratio=2, share=False)
    config.update(dtype="float32", batch=32, total_steps=steps, label_smoothing=0.1)
    config.update(optimizer="muon", base_lr=5e-3, weight_decay=0.1, warmup_share=0.05)
    return config


def _paper(config: ConfigDict, rate: float) -> ConfigDict:
    config.model.update(name="perceiver", scan=True, remat=True)
    config.update(optimizer="lamb", base_lr=rate, adam_eps=1e-6, warmup_share=0.0)
    config.update(batch=512, accum_steps=None, grad_norm_clip=10.0)
    config.mesh.fsdp = None
    return config


RECIPES = {
    recipe.__name__: recipe
    for recipe in (audio, points, images, audio_video, imagenet, audioset, modelnet40)
}


def get_config(recipe: str = "images") -> ConfigDict:
    check_choice("recipe", recipe, RECIPES)
    return RECIPES[recipe]().lock()
