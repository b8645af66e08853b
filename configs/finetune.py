"""Fine-tuning every weight of `init`: on data of your own, or by the ViT paper's recipes.

Those use SGD, cosine decay and clipping. A result is the paper's (Dosovitskiy et al., 2021), for
ViT-B/16 pretrained on ImageNet-21k unless it says otherwise, at the best of four rates. None has
been rerun here. All take `resolution=512`.
"""

from ml_collections import ConfigDict

from vit_jax.core.errors import check_choice
from vit_jax.tasks.classification.task import Classification


def own_data() -> ConfigDict:
    """Fine-tune `init` on `dataset`, at `resolution`.

    It starts from a linear probe, runs AdamW at a rate that suits the weights, and keeps the step
    that does best on the validation split or a holdout. The batch, the steps and the accumulation
    suit the data's size and the machine's.
    """
    config = Classification.default_config()
    config.augment.crop_jitter = 0.1  # No flip, which would turn a "b" into a "d".
    config.update(probe=None, use_best=True, freeze_batch_norm=None, label_smoothing=None)
    config.update(base_lr=None, layer_decay=None, head_lr_scale=None)
    config.update(batch=None, accum_steps=None)
    return config


def imagenet() -> ConfigDict:
    """ImageNet-1k at 384 px, on v3-32. The paper's: 83.97%."""
    return _paper("imagenet2012", 1000, 1_281_167, steps=20_000, rate=0.03)


def imagenet_512() -> ConfigDict:
    """ImageNet-1k at 512 px with averaged weights, on v3-32. The paper's: 85.30% for ViT-L/16."""
    config = imagenet()
    config.update(resolution=512, ema_decay=0.9999)
    return config


def cifar10() -> ConfigDict:
    """CIFAR-10 at 384 px, on v3-8. The paper's: 98.95%."""
    return _paper("cifar10", 10, 50_000, steps=10_000, rate=0.03)


def cifar100() -> ConfigDict:
    """CIFAR-100 at 384 px, on v3-8. The paper's: 91.67%."""
    return _paper("cifar100", 100, 50_000, steps=10_000, rate=0.03)


def pets() -> ConfigDict:
    """Oxford-IIIT Pets at 384 px, on v3-8. The paper's: 94.43%."""
    return _paper("oxford_iiit_pet", 37, 3_680, steps=500, rate=0.01, warmup_steps=100)


def flowers() -> ConfigDict:
    """Oxford Flowers-102 at 384 px, on v3-8. The paper's: 99.38%."""
    return _paper("oxford_flowers102", 102, 1_020, steps=500, rate=0.01, warmup_steps=100)


def vtab() -> ConfigDict:
    """VTAB's protocol of 1,000 examples, for any `dataset`, on v3-8.

    The paper's: 72.72% over VTAB's 19 tasks, for ViT-L/16.
    """
    config = _paper(None, None, None, steps=2_500, rate=0.01)
    config.train_examples = 1000
    config.augment.min_crop_area = 0.75  # The paper's crop takes 384 of 448 px, or 73% of the area.
    return config


def _paper(
    name: str | None,
    classes: int | None,
    images: int | None,
    *,
    steps: int,
    rate: float,
    warmup_steps: int = 500,
) -> ConfigDict:
    config = Classification.default_config()
    config.update(dataset=name and f"tfds:{name}", num_classes=classes, train_size=images)
    config.update(resolution=384, batch=512, total_steps=steps, warmup_share=warmup_steps / steps)
    config.update(optimizer="sgd", base_lr=rate, accum_steps=None, reset_head=True)
    config.model.update(scan=None, remat=None)
    config.mesh.fsdp = None
    config.preprocess.crop_fraction = 0.0
    config.augment.update(min_crop_area=0.05, flip=True)
    return config


RECIPES = {
    "": own_data,
    **{
        recipe.__name__: recipe
        for recipe in (imagenet, imagenet_512, cifar10, cifar100, pets, flowers, vtab)
    },
}


def get_config(recipe: str = "") -> ConfigDict:
    check_choice("recipe", recipe, RECIPES)
    return RECIPES[recipe]().lock()
