"""Training from scratch."""

from ml_collections import ConfigDict

from vit_jax.errors import check_choice
from vit_jax.tasks.classification import classification_config


def digits() -> ConfigDict:
    """A tiny ViT on scikit-learn's 8x8 digits: a minute on a laptop, and no download."""
    config = _laptop()
    config.dataset = "digits"
    config.model.update(patch_size=4, width=64, depth=3, heads=4, mlp_dim=128)
    config.augment.shift = 1
    config.batch = 64
    config.epochs = 60
    config.base_lr = 3e-3
    return config


def fashion_mnist() -> ConfigDict:
    """A small ViT on Fashion-MNIST's idx files: under ten minutes on two cores.

    The default folder is that of Debian's package dataset-fashion-mnist.
    """
    config = _laptop()
    config.dataset = "/usr/share/datasets/fashion-mnist"
    config.model.update(patch_size=7, width=64, depth=3, heads=4, mlp_dim=256)
    config.model.positions = "sincos2d"
    config.augment.flip = True
    config.batch = 128
    config.epochs = 14
    config.base_lr = 8e-3
    config.weight_decay = 0.1
    return config


def imagenet() -> ConfigDict:
    """ViT-B/16 on ImageNet-1k for 300 epochs; needs `dataset`.

    The ViT paper's optimisation for ImageNet alone, with Inception crops and flips. The published
    figure for ViT-B/16 on ImageNet alone is 74.6%; this recipe has not been run at that scale.
    """
    config = classification_config()
    config.num_classes = 1000
    config.train_size = 1_281_167
    config.model.update(name="vit_b16", dropout=0.1, head_bias=-10.0, scan=None, remat=None)
    config.mesh.fsdp = None
    config.resolution = 224
    config.preprocess.crop_fraction = 0.875
    config.augment.update(min_crop_area=0.05, flip=True)
    config.loss = "sigmoid"
    config.batch = 4096
    config.accum_steps = None
    config.epochs = 300
    config.base_lr = 3e-3
    config.warmup_share = 0.1066  # 10,000 of ImageNet's 93,836 steps.
    config.weight_decay = 0.3
    return config


def _laptop() -> ConfigDict:
    config = classification_config()
    config.model.name = "vit"
    config.dtype = "float32"
    config.optimizer = "muon"
    config.beta2 = 0.99
    config.decay_type = "linear"
    config.warmup_share = 0.03
    config.weight_decay = 0.05
    config.label_smoothing = 0.1
    return config


RECIPES = {recipe.__name__: recipe for recipe in (digits, fashion_mnist, imagenet)}


def get_config(recipe: str) -> ConfigDict:
    check_choice("recipe", recipe, RECIPES)
    return RECIPES[recipe]().lock()
