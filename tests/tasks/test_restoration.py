"""Restoring photos and videos: the data, the tiles, the scores and what `predict` writes."""

import av
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms
from sound_helpers import tone, write_sound
from synthesis_helpers import TINY, save, smooth_photo, tiny_net

import vit_jax
from vit_jax import UserError
from vit_jax.data.columns import Columns
from vit_jax.data.restoration import holes, reading, tiles
from vit_jax.data.restoration.damage import Job, bicubic
from vit_jax.data.restoration.references import Reference
from vit_jax.data.video.decoding import open_video
from vit_jax.data.video.preprocessing import Clips
from vit_jax.data.video.writing import write_video
from vit_jax.layers.resize import bicubic_maps
from vit_jax.main import main
from vit_jax.models.restorers.sttn import attend_to_patches
from vit_jax.models.restorers.ttsr import most_alike, transfer
from vit_jax.tasks.common.likeness import compare
from vit_jax.tasks.restoration.filling import from_border, seen_by
from vit_jax.tasks.restoration.task import contrast_loss
from vit_jax.tasks.restoration.tiling import in_tiles
from vit_jax.tasks.restoration.videos import hole_losses
from vit_jax.training.task import create_task

RNG = np.random.default_rng


@pytest.fixture(scope="module")
def ipt():
    """With weights of zero, it is the bicubic filter."""
    return tiny_net("ipt", vit_jax.Preprocessing((12, 12)), std=0, jobs=("x2", "noise30"))


@pytest.fixture(scope="module")
def sttn():
    return tiny_net("sttn", Clips((8, 16), frames=2))


@given(st.integers(1, 30), st.integers(1, 30), st.integers(1, 11), st.integers(1, 3))
def test_tiles_cover_any_photo_exactly(height, width, tile, scale):
    photo = RNG(0).integers(0, 256, (height, width, 2), np.uint8)
    found = in_tiles(photo, (tile, tile + 1), scale, lambda x: x.repeat(scale, 1).repeat(scale, 2))
    np.testing.assert_array_equal(found, photo.repeat(scale, 0).repeat(scale, 1))


def test_tiles_that_disagree_leave_no_seam():
    rng = RNG(0)
    found = in_tiles(
        np.zeros((60, 60, 1), np.uint8),
        (24, 24),
        2,
        lambda x: rng.integers(2, size=(len(x), 1, 1, 1)) * np.full((48, 48, 1), 100),
    )
    assert np.ptp(found) == 100
    assert max(np.abs(np.diff(np.int32(found), axis=axis)).max() for axis in (0, 1)) <= 11


@pytest.mark.parametrize("size", [(24, 36), (3, 4)])
def test_the_models_bicubic_filter_is_pillows(size):
    image = RNG(0).random((12, 16), np.float32)
    wanted = Image.fromarray(image).resize(size[::-1], Image.Resampling.BICUBIC)
    np.testing.assert_allclose(
        bicubic_maps(image[None, ..., None], size)[0, ..., 0], wanted, atol=1e-5
    )


def test_psnr_is_of_the_luma_within_the_border():
    first = np.full((20, 20, 3), 100, np.uint8)
    second = np.pad(first[2:-2, 2:-2] + np.uint8([0, 10, 0]), [(2, 2), (2, 2), (0, 0)])
    found = compare(first, second, luma=True, border=2)["psnr"]
    assert found == pytest.approx(20 * np.log10(255 / (10 * 129.057 / 256)))
    assert compare(first, first, luma=False) == dict(psnr=100, ssim=pytest.approx(1))


def test_a_tile_is_damaged_as_the_whole_photo_would_be():
    photo = smooth_photo(40, 40)
    small, good, centre = tiles.cut_and_damaged(photo, Job.named("x2"), (16, 16), RNG(0))
    np.testing.assert_array_equal(small, bicubic(photo, (20, 20))[2:-2, 2:-2])
    np.testing.assert_array_equal(good, photo[4:-4, 4:-4])
    assert centre.tolist() == [20, 20]


def test_noise_has_its_deviation_and_rain_only_brightens():
    grey = np.full((64, 64, 3), 128, np.uint8)
    assert Job.named("noise20").damage(grey, RNG(0)).std() == pytest.approx(20, rel=0.03)
    rainy = Job.named("rain").damage(grey, RNG(0))
    assert rainy.min() == 128 and 0.02 < (rainy > 140).mean() < 0.4


@pytest.mark.parametrize(
    ("good", "damaged"),
    [
        ("HR/{}.png", "LR/{}.png"),
        ("DIV2K_train_HR/000{}.png", "DIV2K_train_LR_bicubic/X2/000{}x2.png"),
        ("norain/norain-{}.png", "rain/norain-{}x2.jpg"),
        ("img_{}_HR.png", "img_{}_LR.png"),
        ("photos/{}.png", "lowRes/0{}.png"),
    ],
)
def test_pairs_are_found_by_their_names(good, damaged, tmp_path):
    for n in (1, 2, 10):
        save(tmp_path / good.format(n), smooth_photo(9, 12, n))
        save(tmp_path / damaged.format(n), smooth_photo(4, 6, n))
    (pairs,) = reading.open_photos(tmp_path, None, Columns(), reading.DAMAGED).splits.values()
    wanted = {
        (str(tmp_path / good.format(n)), str(tmp_path / damaged.format(n))) for n in (1, 2, 10)
    }
    assert {pairs[n] for n in range(len(pairs))} == wanted and pairs.scale() == 2


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["HR/a", "HR/b", "LR/a"], r"no partner of their name: .*b\.png"),
        (["HR/a", "LR/c"], "no partner"),
        (["a", "a_gt"], "the good half of a pair"),
        (["HR/a", "LR/X2/ax2", "LR/X3/ax3"], "set --config.scale"),
        (["train/HR/a", "train/LR/a", "val/b"], "its split 'val' has none"),
    ],
)
def test_a_broken_pair_is_named(files, message, tmp_path):
    for n, file in enumerate(files):
        save(tmp_path / f"{file}.png", smooth_photo(8, 8, n))
    with pytest.raises(UserError, match=message):
        reading.open_photos(tmp_path, None, Columns(), reading.DAMAGED)


def test_a_class_called_rain_makes_no_pairs(tmp_path):
    for name in ("rain/rain1", "sun/sun1", "fog/fog1"):
        save(tmp_path / f"{name}.png", smooth_photo(8, 8, len(name)))
    assert reading.open_photos(tmp_path, None, Columns(), reading.DAMAGED).layout == "folders"


def test_tiles_of_pairs_show_the_same_place(tmp_path):
    for n in range(3):
        small = smooth_photo(9, 12, n)
        save(tmp_path / f"low/{n}.png", small)
        save(
            tmp_path / f"high/{n}.png",
            np.pad(small.repeat(3, 0).repeat(3, 1), [(0, 2), (0, 1), (0, 0)]),
        )
    config = vit_jax.load_config(
        "restore:denoise", dataset=tmp_path, resolution=4, model=TINY["ipt"]
    )
    ((job, rows),) = create_task(config).batches()[0].items()
    assert job == "x3"
    np.testing.assert_array_equal(rows["input"], rows["target"][:, :, ::3, ::3])


def test_a_photo_keeps_its_orientation_opacity_and_profile(ipt, tmp_path):
    layers = np.dstack([np.full((14, 30, 3), 200, np.uint8), np.full((14, 30), 255, np.uint8)])
    layers[:, 15:] = 0
    (exif := Image.Exif())[0x0112] = 6
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    file = save(tmp_path / "a.png", layers, exif=exif, icc_profile=profile)
    (result,) = ipt.predict(file, out=tmp_path / "out", job="x2")
    with Image.open(result["picture"]) as written:
        assert (
            written.size == (28, 60)
            and not written.getexif()
            and written.info["icc_profile"] == profile
        )
        pixels = np.asarray(written)
    assert (pixels[:26, :, 3] == 255).all() and not pixels[34:, :, 3].any()
    assert (pixels[..., :3] == 200).all()  # The clear half's black leaves no fringe.
    with pytest.raises(UserError, match="Nothing is overwritten"):
        ipt.predict(file, out=tmp_path / "out", job="x2")
    assert ipt.restore(smooth_photo(5, 3, channels=1), "x2").mode == "L"


def test_evaluation_scores_each_job_beside_the_plain_method(ipt, tmp_path):
    for n in range(2):
        save(tmp_path / f"{n}.png", smooth_photo(41, 30, n))
    scores = ipt.evaluate(tmp_path)
    assert scores["x2/psnr"] == pytest.approx(scores["x2/bicubic_psnr"], abs=0.1)
    assert scores["noise30/psnr"] == scores["noise30/input_psnr"] == pytest.approx(18.9, abs=0.4)
    assert scores["count"] == 2
    with pytest.raises(UserError, match="Choose one with --job: x2, noise30"):
        ipt.predict(tmp_path)


def test_ttsr_takes_the_patches_of_the_papers_equations():
    queries, keys, values = (
        RNG(n).normal(size=shape).astype(np.float32)
        for n, shape in enumerate([(1, 3, 4, 2), (1, 5, 4, 2), (1, 10, 8, 3)])
    )

    def patch(maps, y, x, side=1):
        return np.pad(maps[0], [(side, side), (side, side), (0, 0)])[y * side :][
            : 3 * side, x * side :
        ][:, : 3 * side]

    folded, gate = np.zeros((10, 12, 3)), np.zeros((3, 4))
    for y, x in np.ndindex(3, 4):
        own = patch(queries, y, x) / np.linalg.norm(patch(queries, y, x))
        cosines = {
            at: (own * patch(keys, *at)).sum() / np.linalg.norm(patch(keys, *at))
            for at in np.ndindex(5, 4)
        }
        best = max(cosines, key=cosines.get)
        folded[2 * y : 2 * y + 6, 2 * x : 2 * x + 6] += patch(values, *best, 2) / 9
        gate[y, x] = cosines[best]
    places, cosine = jax.jit(most_alike)(queries, keys)
    np.testing.assert_allclose(cosine[0, ..., 0], gate, atol=1e-5)
    np.testing.assert_allclose(
        jax.jit(transfer, static_argnums=2)(values, places, 2)[0], folded[2:-2, 2:-2], atol=1e-5
    )


def test_a_tile_finds_its_place_in_a_darker_reference():
    photo = smooth_photo(90, 120)
    tile = bicubic(photo, (45, 60))[20:28, 31:39]
    np.testing.assert_array_equal(
        Reference(photo // 2, (8, 8), 2, 1).window(tile), photo[38:58, 60:80] // 2
    )


def test_the_losses_are_the_papers():
    tokens = RNG(0).normal(size=(3, 1, 4, 5)).astype(np.float32)
    own = tokens[:, 0] / np.linalg.norm(tokens[:, 0], axis=-1, keepdims=True)
    odds = [[np.exp(own[:, t - 1] @ own[n, t]) for t in range(4)] for n in range(3)]
    wanted = [np.mean([-np.log(x[n] / x.sum()) for x in odds[n]]) for n in range(3)]
    np.testing.assert_allclose(contrast_loss(tokens, 1), wanted, rtol=1e-5)

    errors, hole = RNG(0).normal(size=(1, 2, 4, 4, 3)), RNG(1).random((1, 2, 4, 4, 1)) < 0.3
    found = hole_losses(errors, 0 * errors, hole)
    for name, mask in dict(hole_loss=hole, valid_loss=~hole).items():
        assert found[name][0] == pytest.approx(np.abs(errors * mask).mean() / mask.mean(), rel=1e-5)


def test_sttn_copies_from_any_frame_but_from_no_hole():
    values = np.stack([np.full((4, 6, 1), 1000.0), np.full((4, 6, 1), 3.0)])
    seen = np.stack([np.zeros((4, 6, 1)), np.ones((4, 6, 1))])
    found = attend_to_patches(0 * values, 0 * values, values, seen, 2, frames=2)
    np.testing.assert_allclose(found, 3, rtol=0.03)


@given(st.integers(1, 200))
def test_every_group_of_frames_sees_itself_and_as_many_others(count):
    groups = {start: seen_by(start, count) for start in range(0, count, 5)}
    assert len({len({*x}) for x in groups.values()}) == 1
    assert all(
        {*range(k, min(k + 5, count))} <= {*x} and min(x) > k - 90 for k, x in groups.items()
    )


def test_filling_from_the_border_continues_a_slope():
    slope = np.add.outer(3 * np.arange(12), 5 * np.arange(10)).astype(np.uint8)[..., None]
    hole = np.pad(np.ones((6, 4, 1), bool), [(3, 3), (3, 3), (0, 0)])
    np.testing.assert_array_equal(from_border(slope * ~hole, hole), slope)


def test_a_filled_video_changes_only_in_the_hole_and_keeps_its_sound(sttn, tmp_path):
    frames = np.stack([smooth_photo(21, 34, n) for n in range(7)])
    marked = holes.random_holes(range(7), (21, 34), RNG(0), moving=True)[..., 0]
    for n, mask in enumerate(marked):
        save(tmp_path / f"masks/m{5 * n}.png", np.uint8(mask))
    write_sound(tmp_path / "tone.wav", tone(440, 0.7))
    write_video(frames, 10, tmp_path / "clip.mkv", tmp_path / "tone.wav")
    (result,) = sttn.predict(tmp_path / "clip.mkv", masks=tmp_path / "masks", out=tmp_path / "out")
    with open_video(result["video"]) as video:
        assert (video.rate, holes.frame_count(video)) == (10, 7)
        filled = np.stack([*holes.frames_at(video, range(7))])
    np.testing.assert_array_equal(filled[~marked], frames[~marked])
    assert (filled[marked] != frames[marked]).mean() > 0.9
    with av.open(result["video"]) as written:
        assert sum(x.samples / x.sample_rate for x in written.decode(audio=0)) == pytest.approx(0.7)
    # Nothing of what was in the hole has a say.
    np.testing.assert_array_equal(
        [*sttn.fill(np.where(marked[..., None], 255, frames).astype(np.uint8), marked)], filled
    )


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        (None, "--masks"),
        (np.ones((2, 9, 9)), "2 masks for 3 frames"),
        (np.ones((4, 5)), "A mask is 5x4, and its frame 9x9"),
    ],
)
def test_wrong_masks_are_named_and_nothing_is_written(masks, message, sttn, tmp_path):
    with pytest.raises(UserError, match=message):
        sttn.predict(np.zeros((3, 9, 9, 3), np.uint8), masks=masks, out=tmp_path)
    assert not [*tmp_path.iterdir()]


@pytest.mark.slow
def test_ipt_learns_several_jobs_and_goes_on_with_one(tmp_path, capsys):
    for n in range(6):
        save(tmp_path / f"photos/{n}.png", smooth_photo(40, 40, n))
    fields = dict(dataset=tmp_path / "photos", resolution=8, model=TINY["ipt"] | {"features": 8})
    scores = vit_jax.train(
        "restore:denoise",
        tmp_path / "all",
        scale=(2, 3),
        rain=True,
        contrast=0.01,
        total_steps=120,
        **fields,
    )
    assert scores["eval/noise30/psnr"] > scores["eval/noise30/input_psnr"] + 1
    vit_jax.train(
        "restore:super_resolution",
        tmp_path / "one",
        init=tmp_path / "all",
        scale=3,
        dataset=fields["dataset"],
        total_steps=1,
    )
    assert (
        main(
            [
                "predict",
                str(tmp_path / "one"),
                str(tmp_path / "photos/0.png"),
                f"--out={tmp_path}/out",
            ]
        )
        == 0
    )
    assert Image.open(tmp_path / "out/0_restored.png").size == (120, 120)


def test_folders_of_masks_are_no_videos(tmp_path):
    for n, folder in enumerate(("frames", "masks", "Annotations/swan", "JPEGImages/swan")):
        save(tmp_path / folder / "0.png", smooth_photo(8, 8, n))
    write_video([smooth_photo(8, 8)], 10, tmp_path / "more/mask_dance.mkv", None)
    found = reading.open_videos(tmp_path, Columns()).splits["all"].images
    assert {*found} == {
        str(tmp_path / x) for x in ("frames", "JPEGImages/swan", "more/mask_dance.mkv")
    }
