"""VQ-GAN against diffusers, and PSNR and SSIM against scikit-image."""

import numpy as np
import pytest
from synthesis_helpers import smooth_photo
from torch_helpers import torch

import vit_jax
from vit_jax.tasks.common.likeness import compare

pytestmark = pytest.mark.parity


def test_vqgan_equals_diffusers(tmp_path):
    from diffusers import VQModel

    blocks = dict(
        down_block_types=("DownEncoderBlock2D", "DownEncoderBlock2D", "AttnDownEncoderBlock2D"),
        up_block_types=("AttnUpDecoderBlock2D", "UpDecoderBlock2D", "UpDecoderBlock2D"),
    )
    sizes = dict(
        block_out_channels=(8, 8, 16), layers_per_block=2, latent_channels=5, vq_embed_dim=3
    )
    torch.manual_seed(0)
    peer = VQModel(**blocks, **sizes, num_vq_embeddings=20, norm_num_groups=4).eval()
    for array in peer.parameters():
        array.data.normal_(0, 0.15 if array.ndim == 4 else 0.5)
    images = np.random.default_rng(0).uniform(-1, 1, (2, 16, 24, 3)).astype(np.float32)
    with torch.no_grad():
        inputs = torch.tensor(images).permute(0, 3, 1, 2)
        latents = peer.encode(inputs).latents.permute(0, 2, 3, 1).reshape(-1, 3)
        peer.quantize.embedding.weight.copy_(latents[:20] + 0.1 * torch.randn(20, 3))
        wanted, codes = peer(inputs), peer.quantize(peer.encode(inputs).latents)[2][2]
    peer.save_pretrained(tmp_path)
    net = vit_jax.load(tmp_path)
    passed = net.model.apply(net.variables, images, method="reconstruct")
    assert passed.codes.ravel().tolist() == codes.tolist() and len({*codes.tolist()}) > 2
    np.testing.assert_allclose(net(images), wanted.sample.permute(0, 2, 3, 1), atol=2e-5)
    np.testing.assert_allclose(passed.code_loss.mean(), wanted.commit_loss, atol=2e-5)


def test_the_scores_equal_scikit_images():
    from skimage import metrics

    first = smooth_photo(30, 41)
    second = first // 2 + smooth_photo(30, 41, 1) // 3
    how = dict(gaussian_weights=True, use_sample_covariance=False, channel_axis=2, data_range=255)
    psnr, ssim = (
        metrics.peak_signal_noise_ratio(first, second),
        metrics.structural_similarity(first, second, **how),
    )
    assert compare(first, second, luma=False) == pytest.approx(dict(psnr=psnr, ssim=ssim))
