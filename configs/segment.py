"""Semantic segmentation, from a classifier's weights in `init`.

A paper's recipe needs `dataset`. Its result is the published one, at a single scale: none has been
rerun here.
"""

from ml_collections import ConfigDict

from vit_jax.core.errors import check_choice
from vit_jax.tasks.segmentation.task import Segmentation


def own_data() -> ConfigDict:
    """Segment the images/ and masks/ of `dataset`, starting from `init`.

    The decoder suits the backbone, and the depth, crop, batch and steps suit the machine.
    """
    config = Segmentation.default_config()
    config.augment.update(min_scale=0.75, max_scale=1.5, color_jitter=0.25)
    config.update(batch=None, accum_steps=None, decay_type="polynomial", warmup_share=0.05)
    config.update(base_lr=3e-4, head_lr_scale=10.0, layer_decay=0.9, weight_decay=0.05)
    config.update(depth_share=None, class_balance=0.5)
    return config


def setr_cityscapes() -> ConfigDict:
    """SETR-PUP with ViT-L/16 on Cityscapes at 768 px, on v3-8.

    Zheng et al. (2021). The paper's: 79.34 mIoU; 77.90 for `setr_naive`, and 77.24 for `setr_mla`,
    which takes a `base_lr` of 0.002.
    """
    config = _setr("setr_pup_vit_l16")
    config.update(num_classes=19, train_size=2975, resolution=768, short_side=1024)
    config.update(batch=8, total_steps=80_000, base_lr=0.01)
    return config


def setr_ade20k() -> ConfigDict:
    """SETR-MLA with ViT-L/16 on ADE20K at 512 px, on v3-8.

    Zheng et al. (2021). The paper's: 48.64 mIoU, and 50.28 over several scales.
    """
    config = _on_ade20k(_setr("setr_mla_vit_l16"))
    config.base_lr = 0.001
    return config


def upernet_ade20k() -> ConfigDict:
    """UperNet with Swin-T on ADE20K at 512 px, on v3-8.

    Liu et al. (2021). The official code's: 44.51 mIoU, and 45.81 over several scales.
    """
    config = _on_ade20k(_paper("upernet_swin_t"))
    config.model.update(drop_path=0.3, decoder_dropout=0.1)
    config.update(base_lr=6e-5, weight_decay=0.01, decay_type="linear", warmup_share=1500 / 160_000)
    config.window = "whole"
    return config


def _paper(model: str) -> ConfigDict:
    config = Segmentation.default_config()
    config.model.name = model
    config.augment.color_jitter = 0.5
    config.grad_norm_clip = 0.0
    return config


def _setr(model: str) -> ConfigDict:
    config = _paper(model)
    config.model.update(scan=True, remat=True)
    config.mesh.fsdp = None
    config.update(optimizer="sgd", head_lr_scale=10.0)
    config.update(decay_type="polynomial", end_lr=1e-4, warmup_share=0.0)
    return config


def _on_ade20k(config: ConfigDict) -> ConfigDict:
    config.update(num_classes=150, train_size=20_210, resolution=512, short_side=512)
    config.update(batch=16, total_steps=160_000)
    return config


RECIPES = {
    "": own_data,
    **{recipe.__name__: recipe for recipe in (setr_cityscapes, setr_ade20k, upernet_ade20k)},
}


def get_config(recipe: str = "") -> ConfigDict:
    check_choice("recipe", recipe, RECIPES)
    return RECIPES[recipe]().lock()
