"""Models that make new images.

A paper's recipe needs `dataset`. Its result is the published one, and has not been rerun here.
"""

from ml_collections import ConfigDict

from vit_jax.core.errors import check_choice
from vit_jax.tasks.generation.base import GenerationTask
from vit_jax.tasks.generation.sequences import (
    CodeGeneration,
    PixelGeneration,
    TextToImageGeneration,
)
from vit_jax.tasks.generation.transgan import GanTraining
from vit_jax.tasks.generation.vqgan import Tokenizing


def pixels() -> ConfigDict:
    """Learn to write images like those of `dataset` pixel by pixel, with the Image Transformer."""
    return _own_data(PixelGeneration)


def vqgan() -> ConfigDict:
    """Learn to turn the images of `dataset` into codes and back, with VQ-GAN."""
    config = _own_data(Tokenizing)
    config.update(adversarial=0.1, critic_from=0.5, momentum=0.5, beta2=0.9)
    return config


def prior() -> ConfigDict:
    """Learn to write images like those of `dataset` in the codes of the VQ-GAN `init`."""
    return _own_data(CodeGeneration)


def text_to_image() -> ConfigDict:
    """Learn to draw the captions or class names of `dataset`, with the VQ-GAN `init`."""
    return _own_data(TextToImageGeneration)


def transgan() -> ConfigDict:
    """Learn to make images like those of `dataset`, with TransGAN."""
    config = _own_data(GanTraining)
    config.update(momentum=0.0, grad_norm_clip=0.0, ema_decay=0.99, decay_type="cooldown")
    return config


def image_transformer_cifar10() -> ConfigDict:
    """Image Transformer on CIFAR-10, on v3-8.

    Parmar et al. (2018). The paper's: 2.90 bits a dimension.
    """
    config = _paper(PixelGeneration, "image_transformer", 50_000, 32)
    config.model.dropout = 0.3
    config.update(batch=32, total_steps=1_000_000, conditional=False)
    config.update(base_lr=7e-4, decay_type="rsqrt", warmup_steps=4000, beta2=0.997)
    return config


def vqgan_imagenet() -> ConfigDict:
    """VQ-GAN with 1,024 codes on ImageNet, on v3-32. Give it a backbone as `perceptual`.

    Esser et al. (2021). The official code's: a reconstruction FID of 7.94.
    """
    config = _paper(Tokenizing, "vqgan", 1_281_167, 256)
    config.update(batch=64, epochs=12, base_lr=2.9e-4, momentum=0.5, beta2=0.9, grad_norm_clip=0.0)
    config.update(adversarial=0.8, critic_from=0.2, decay_type="constant", warmup_share=0.0)
    return config


def prior_imagenet() -> ConfigDict:
    """VQ-GAN's Transformer of 1.4B parameters on ImageNet, over the VQ-GAN `init`, on v3-128.

    Esser et al. (2021).
    """
    config = _on_codes(CodeGeneration, "prior", 1_281_167)
    config.model.update(width=1536, depth=48, heads=16, mlp_dim=6144)
    config.update(num_classes=1000, batch=512, epochs=100, base_lr=3e-4, weight_decay=0.01)
    return config


def dalle() -> ConfigDict:
    """DALL-E's Transformer of 12B parameters, over the VQ-GAN `init`, on v3-1024.

    Ramesh et al. (2021), who had 250 million captioned photos and a tokenizer of their own.
    """
    config = _on_codes(TextToImageGeneration, "dalle", 250_000_000)
    config.mesh.update(fsdp=128, model=2)
    config.update(
        vocab_size=16_384, batch=1024, total_steps=430_000, base_lr=4.5e-4, warmup_steps=5000
    )
    config.update(weight_decay=0.045, beta2=0.96, grad_norm_clip=4.0)
    return config


def cogview() -> ConfigDict:
    """CogView's Transformer of 4B parameters, over the VQ-GAN `init`, on v3-512.

    Ding et al. (2021), who had 30 million captioned photos. The paper's: an FID of 27.1 on COCO.
    """
    config = _on_codes(TextToImageGeneration, "cogview", 30_000_000)
    config.update(vocab_size=50_000, batch=6144, total_steps=144_000, base_lr=3e-4, text_share=None)
    config.update(weight_decay=0.04, warmup_share=0.02)
    return config


def transgan_cifar10() -> ConfigDict:
    """TransGAN on CIFAR-10, on v3-8.

    Jiang et al. (2021). The paper's: an FID of 9.26.
    """
    config = _paper(GanTraining, "transgan", 50_000, 32)
    config.augment.flip = True
    config.update(
        batch=64, total_steps=2_000_000, critic_steps=4, diff_augment=True, ema_decay=0.9999
    )
    config.update(base_lr=1e-4, momentum=0.0, beta2=0.99, grad_norm_clip=0.0)
    config.update(decay_type="constant", warmup_share=0.0)
    return config


def _own_data(task: type[GenerationTask]) -> ConfigDict:
    config = task.default_config()
    config.update(
        batch=None, accum_steps=None, base_lr=None, warmup_share=0.03, beta2=0.99, eval_examples=500
    )
    return config


def _paper(task: type[GenerationTask], model: str, images: int, side: int | None) -> ConfigDict:
    config = task.default_config()
    config.model.name = model
    config.update(train_size=images, resolution=side, accum_steps=None, eval_examples=10_000)
    return config


def _on_codes(task: type[GenerationTask], model: str, images: int) -> ConfigDict:
    config = _paper(task, model, images, None)  # The VQ-GAN decides the resolution.
    config.model.remat = True
    config.mesh.fsdp = None
    config.beta2 = 0.95
    return config


_OWN = pixels, vqgan, prior, text_to_image, transgan
_PAPERS = (
    image_transformer_cifar10,
    vqgan_imagenet,
    prior_imagenet,
    dalle,
    cogview,
    transgan_cifar10,
)
RECIPES = {x.__name__: x for x in (*_OWN, *_PAPERS)}


def get_config(recipe: str = "pixels") -> ConfigDict:
    check_choice("recipe", recipe, RECIPES)
    return RECIPES[recipe]().lock()
