"""RandAugment, colour jitter, erasing, repeats and mixing."""

import collections

import jax
import numpy as np
import pytest
from helpers import SMALL
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance, ImageOps
from step_helpers import classifier

import vit_jax
from vit_jax.data.image import mixing, randaugment
from vit_jax.data.image.augment import Augmentation
from vit_jax.data.image.preprocessing import Preprocessing
from vit_jax.data.image.randaugment import POLICIES

PIXELS = np.random.default_rng(0).integers(30, 220, (20, 40, 3), np.uint8)
VIEW = Preprocessing((20, 40))
GREY = (128,) * 3


def applied(name, amount, pixels=PIXELS):
    rng = np.random.default_rng(0)
    return np.asarray(randaugment.apply(Image.fromarray(pixels), name, amount, rng))


def affine(*matrix):
    return lambda x: x.transform(x.size, Image.Transform.AFFINE, matrix, fillcolor=GREY)


@pytest.mark.parametrize(
    ("name", "google", "timm"),
    [
        ("autocontrast", ImageOps.autocontrast, None),
        ("equalize", ImageOps.equalize, None),
        ("invert", ImageOps.invert, None),
        ("rotate", lambda x: x.rotate(-24, fillcolor=GREY), None),
        ("shear_x", affine(1, -0.24, 0, 0, 1, 0), None),
        ("shear_y", affine(1, 0, 0, -0.24, 1, 0), None),
        ("translate_x", affine(1, 0, -80 * 40 / 224, 0, 1, 0), affine(1, 0, -14.4, 0, 1, 0)),
        ("translate_y", affine(1, 0, 0, 0, 1, -80 * 20 / 224), affine(1, 0, 0, 0, 1, -7.2)),
        ("posterize", lambda x: ImageOps.posterize(x, 3), lambda x: ImageOps.posterize(x, 1)),
        ("solarize", lambda x: ImageOps.solarize(x, 204), lambda x: ImageOps.solarize(x, 52)),
        ("solarize_add", lambda x: x.point(lambda v: v + 88 * (v < 128)), None),
        *(
            (
                kind.__name__.lower(),
                lambda x, kind=kind: kind(x).enhance(1.54),
                lambda x, kind=kind: kind(x).enhance(0.28),
            )
            for kind in (
                *(ImageEnhance.Color, ImageEnhance.Contrast),
                *(ImageEnhance.Brightness, ImageEnhance.Sharpness),
            )
        ),
    ],
)
def test_each_operation_at_magnitude_8_is_pillows(name, google, timm):
    for policy, expected in (("google", google), ("timm", timm or google)):
        found = applied(name, POLICIES[policy].amounts[name](0.8, -1))
        np.testing.assert_array_equal(found, expected(Image.fromarray(PIXELS)))
        assert (found != PIXELS).any()


def test_contrast_turns_about_the_images_own_mean():
    halves = np.uint8([[[192, 64, 64], [64, 192, 192]]]).repeat(8, 0)
    assert applied("contrast", 1.9, halves)[0].tolist() == [[249, 6, 6], [6, 249, 249]]


def test_cutout_greys_a_square():
    covered = (applied("cutout", 0.3, np.zeros_like(PIXELS)) == 128).all(-1)
    assert (covered.any(0).sum(), covered.any(1).sum(), covered.sum()) == (6, 6, 36)


@pytest.mark.parametrize(("policy", "kinds", "share"), [("google", 16, 1), ("timm", 15, 0.5)])
def test_operations_are_drawn_evenly_and_turn_both_ways(policy, kinds, share):
    drawn = randaugment.draw(POLICIES[policy], 8000, 9, np.random.default_rng(0))
    counts = collections.Counter(name for name, _ in drawn)
    assert list(counts.values()) == pytest.approx([8000 * share / kinds] * kinds, rel=0.2)
    angles = np.array([amount for name, amount in drawn if name == "rotate"])
    assert abs(np.sign(angles).mean()) < 0.15 and abs(angles).max() <= 30
    assert abs(angles).mean() == pytest.approx(27, abs=0.3)
    assert abs(angles).std() == pytest.approx(1.5 * (policy == "timm"), abs=0.2)


@given(
    policy=st.sampled_from(list(POLICIES)),
    level=st.floats(0, 1),
    shape=st.tuples(st.integers(1, 9), st.integers(1, 9), st.sampled_from([1, 3])),
    seed=st.integers(0, 99),
)
def test_any_view_has_the_shape_follows_its_seed_and_spares_the_source(policy, level, shape, seed):
    magnitude = level * POLICIES[policy].most
    augment = Augmentation(
        crop_jitter=0.1,
        flip=True,
        randaugment_ops=8,
        randaugment_magnitude=magnitude,
        randaugment_policy=policy,
        color_jitter=level,
        erase=1,
    )
    pixels = PIXELS[: shape[0], : shape[1], : shape[2]].copy()
    pixels.flags.writeable = False
    view = Preprocessing(shape[:2], shape[2])
    first, again = (augment(pixels, view, np.random.default_rng(seed)) for _ in range(2))
    assert (first.shape, first.dtype) == (shape, np.uint8)
    np.testing.assert_array_equal(first, again)


def views(pixels, count, view=VIEW, **options):
    augment, rng = Augmentation(**options), np.random.default_rng(0)
    return np.stack([augment(pixels, view, rng) for _ in range(count)])


def test_timms_policy_fills_with_the_mean_colour():
    view = Preprocessing((20, 40), mean=(0.485, 0.456, 0.406))
    options = dict(randaugment_ops=1, randaugment_policy="timm")
    corners = views(np.zeros_like(PIXELS), 100, view, **options)[:, 0, 0].tolist()
    assert [124, 116, 104] in corners and [128] * 3 not in corners


def test_jitter_scales_a_grey_image_up_and_down():
    levels = views(np.full_like(PIXELS, 100), 300, color_jitter=0.4)[:, 0, 0, 0]
    assert 59 <= levels.min() < 65 and 135 < levels.max() <= 140


def test_erasing_puts_normal_noise_in_one_box_of_some_images():
    view = Preprocessing((20, 40), std=0.1)
    seen = views(np.zeros_like(PIXELS), 400, view, erase=0.25)
    boxes = [box for box in seen.any(-1) if box.any()]
    assert len(boxes) == pytest.approx(100, abs=25)
    assert all(box.sum() == box.any(0).sum() * box.any(1).sum() for box in boxes)
    assert 0.015 < min(map(np.mean, boxes)) < max(map(np.mean, boxes)) < 0.36
    noise = view.normalize(seen)[seen.any(-1)]
    assert (noise.mean(), noise.std()) == pytest.approx((0, 1), abs=0.03)


def test_repeats_share_a_batch_but_no_noise_and_no_example_is_skipped():
    def transform(item, rng):
        return {"item": item, "noise": rng.random()}

    data = vit_jax.training_batches(range(12), transform, batch=8, seed=0, repeats=3)
    items = np.stack([data[step]["item"] for step in range(4)])
    assert sorted(items[:, :3].ravel()) == list(range(12))
    np.testing.assert_array_equal(items[:, 3:], items[:, :5])
    assert len(set(data[0]["noise"])) == 8


def mixed(mixup, cutmix):
    """A white image and a black one, by 500 keys."""
    pixels = np.uint8([255, 0]).reshape(2, 1, 1, 1) * np.ones((16, 24, 3), np.uint8)
    keys = jax.random.split(jax.random.key(0), 500)
    return jax.device_get(jax.jit(jax.vmap(lambda k: mixing.mix(pixels, k, mixup, cutmix)))(keys))


@pytest.mark.parametrize(("mixup", "cutmix", "cut"), [(0.8, 0, 0), (0, 1, 1), (0.8, 1, 0.5)])
def test_the_share_is_what_the_pixels_show(mixup, cutmix, cut):
    pixels, shares = mixed(mixup, cutmix)
    np.testing.assert_allclose(pixels[:, 0].mean((1, 2, 3)), 255 * shares, atol=0.51)
    np.testing.assert_allclose(pixels[:, 1].mean((1, 2, 3)), 255 * (1 - shares), atol=0.51)
    assert np.mean(np.ptp(pixels[:, 0], (1, 2, 3)) == 255) == pytest.approx(cut, abs=0.06)
    if not cutmix:
        assert shares.var() == pytest.approx(1 / (4 * (2 * mixup + 1)), rel=0.1)


def test_the_loss_weighs_each_label_by_its_share_of_the_image():
    task = classifier(SMALL, augment=dict(cutmix=1.0), label_smoothing=0.3).stepper.task
    labels, logits = np.int32([0, 1, 2, 2]), np.log([0.7, 0.2, 0.1])
    pixels = np.uint8(255 * np.eye(3)[labels])[:, None, None] * np.ones((8, 8, 1), np.uint8)
    batch = task.prepare({"input": pixels, "label": labels}, jax.random.key(1))
    shown = np.asarray(batch["input"]).mean((1, 2)) / 255
    assert 0.1 < shown[0, 0] < 0.9

    class Constant:
        def apply(self, variables, images, **_):
            return np.tile(logits, (len(images), 1)), {}

    task.model = Constant()
    loss = task.loss({"params": {}}, batch, jax.random.key(0))
    assert loss.total == pytest.approx(-((0.7 * shown + 0.1) * logits).sum())
    assert loss.metrics["accuracy"].total == pytest.approx(shown[:, 0].sum())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(erase=1.5), "erase must be at most 1"),
        (dict(mixup=-1), "mixup must be"),
        (dict(repeats=0), "repeats must be"),
        (dict(randaugment_policy="tim"), "Did you mean 'timm'"),
        (dict(randaugment_policy="timm", randaugment_magnitude=15), "goes up to 10"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(vit_jax.UserError, match=message):
        Augmentation(**options)
