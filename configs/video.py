"""Video classification, from an image ViT or a video model in `init`.

A paper's recipe needs `dataset` and an `init` pretrained on ImageNet-21k. Its result is the
published one: none has been rerun here.
"""

from ml_collections import ConfigDict

from vit_jax.core.errors import check_choice
from vit_jax.tasks.classification.video import VideoClassification


def own_data() -> ConfigDict:
    """Classify the videos of `dataset`, starting from `init`.

    An image ViT becomes a divided TimeSformer. The size, views, batch and steps suit the machine.
    """
    config = VideoClassification.default_config()
    config.augment.update(
        crop_shares=(0.6, 1.0), color_jitter=0.4
    )  # A flip would reverse a motion.
    config.update(batch=None, accum_steps=None, warmup_share=0.1, label_smoothing=0.1)
    config.update(base_lr=1e-4, head_lr_scale=10.0, weight_decay=0.05)
    return config


def vivit_kinetics400() -> ConfigDict:
    """ViViT-B/16x2 on Kinetics-400, on v3-32.

    Arnab et al. (2021). The paper's: 80.0%; 78.8% for `vivit_factorised_encoder_b16`, and 77.4% for
    `vivit_factorised_attention_b16`.
    """
    config = _vivit("vivit_b16", classes=400, epochs=30, rate=0.1)
    config.augment.update(flip=True, color_jitter=0.4)
    return config


def vivit_ssv2() -> ConfigDict:
    """ViViT-L/16x2 with a factorised encoder on Something-Something v2, on v3-32.

    Arnab et al. (2021), who start it from a Kinetics model. The paper's: 65.9%.
    """
    config = _vivit("vivit_factorised_encoder_l16", classes=174, epochs=35, rate=0.4)
    config.update(train_size=168_913, stride=1, resolution=256, label_smoothing=0.3)
    config.augment.update(mixup=0.3, randaugment_ops=2, randaugment_magnitude=20.0)
    config.model.drop_path = 0.3
    config.preprocess.crop_fraction = 256 / 288
    config.augment.crop_shares = (0.67, 0.99)  # A short side of 288 px, scaled by 0.9 to 1.33.
    return config


def timesformer_kinetics400() -> ConfigDict:
    """Divided TimeSformer on Kinetics-400, on v3-8. Bertasius et al. (2021). The paper's: 78.0%."""
    config = _timesformer(classes=400)
    config.update(stride=32, fps=30.0)
    config.augment.flip = True
    return config


def timesformer_ssv2() -> ConfigDict:
    """Divided TimeSformer on Something-Something v2, on v3-8.

    Bertasius et al. (2021). The paper's: 59.5%.
    """
    config = _timesformer(classes=174)
    config.update(train_size=168_913, stride=0)
    return config


def _paper(model: str, classes: int) -> ConfigDict:
    """With no flip, which would turn "left to right" into another class."""
    config = VideoClassification.default_config()
    config.model.name = model
    config.update(num_classes=classes, resolution=224, accum_steps=None, reset_head=True)
    config.mesh.fsdp = None
    return config


def _vivit(model: str, *, classes: int, epochs: int, rate: float) -> ConfigDict:
    config = _paper(model, classes)
    config.model.update(scan=True, remat=True)
    config.update(frames=32, stride=2, views="4x3", batch=64, batch_eval=32)
    config.update(optimizer="sgd", base_lr=rate, epochs=float(epochs), warmup_share=2.5 / epochs)
    config.preprocess.crop_fraction = 0.875
    config.augment.crop_shares = (0.66, 0.97)
    return config


def _timesformer(*, classes: int) -> ConfigDict:
    config = _paper("timesformer_b16", classes)
    config.model.drop_path = 0.1
    # The official configs name a batch of 8, which their trainer accumulates to 64.
    config.update(frames=8, views="1x3", batch=64, epochs=15.0, warmup_share=0.0)
    config.update(optimizer="nesterov", base_lr=0.005, l2_penalty=1e-4, grad_norm_clip=0.0)
    config.update(decay_type="steps", decay_at=(11 / 15, 14 / 15))
    config.preprocess.crop_fraction = 1.0
    config.augment.crop_shares = (0.7, 0.875)
    return config


_PAPERS = (vivit_kinetics400, vivit_ssv2, timesformer_kinetics400, timesformer_ssv2)
RECIPES = {"": own_data, **{recipe.__name__: recipe for recipe in _PAPERS}}


def get_config(recipe: str = "") -> ConfigDict:
    check_choice("recipe", recipe, RECIPES)
    return RECIPES[recipe]().lock()
