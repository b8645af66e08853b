import numpy as np
import pytest
import torch_helpers
from helpers import assert_close, random_images
from torch_helpers import torch, transformers

import vit_jax

pytestmark = pytest.mark.parity

SIZES = dict(hidden_size=24, num_hidden_layers=2, num_attention_heads=3, intermediate_size=40)


def run(model, clips):
    with torch.no_grad():
        return model(torch.from_numpy(clips).permute(0, 1, 4, 2, 3)).logits


def timesformer(folder, attention):
    settings = dict(image_size=12, patch_size=4, num_frames=4, attention_type=attention)
    reference = torch_helpers.randomised("TimesformerForVideoClassification", **SIZES, **settings)
    reference.save_pretrained(folder)
    return reference


def test_vivit_matches(tmp_path):
    settings = dict(image_size=12, tubelet_size=[2, 4, 4], num_frames=8)
    reference = torch_helpers.randomised("VivitForVideoClassification", **SIZES, **settings)
    reference.save_pretrained(tmp_path)
    clips = random_images(2, 8, 12, 12, 3)
    assert_close(vit_jax.load(tmp_path)(clips), run(reference, clips))

    processor = transformers.VivitImageProcessor(size={"shortest_edge": 12}, crop_size=12)
    processor.save_pretrained(tmp_path)
    video = np.random.default_rng(0).integers(256, size=(8, 12, 20, 3), dtype=np.uint8)
    expected = processor(list(video), return_tensors="np").pixel_values[0].transpose(0, 2, 3, 1)
    assert_close(vit_jax.load(tmp_path, stride=1).preprocess(video), expected)


@pytest.mark.parametrize("attention", ["divided_space_time", "joint_space_time"])
def test_timesformer_matches(tmp_path, attention):
    reference, clips = timesformer(tmp_path, attention), random_images(2, 4, 12, 12, 3)
    assert_close(vit_jax.load(tmp_path)(clips), run(reference, clips))


def test_space_only_matches_on_one_frame(tmp_path):
    """transformers gives a row for each frame."""
    reference, clips = timesformer(tmp_path, "space_only"), random_images(2, 1, 12, 12, 3)
    assert_close(vit_jax.load(tmp_path, frames=1)(clips), run(reference, clips))


def test_timesformer_matches_on_more_frames_and_pixels(tmp_path):
    reference, clips = timesformer(tmp_path, "joint_space_time"), random_images(2, 7, 20, 20, 3)
    assert_close(vit_jax.load(tmp_path, frames=7, resolution=20)(clips), run(reference, clips))
