import json
import shutil

import numpy as np
import pytest
from helpers import SMALL, assert_close, assert_trees_close, metrics, train_tiny
from video_helpers import fading, write_video

import vit_jax
from vit_jax.main import main
from vit_jax.training.optim.optimizers import learning_rate
from vit_jax.training.task import create_task

RUN = dict(frames=4, views="2x3", resolution=8, batch=8, total_steps=40, base_lr=0.01)
RUN |= {"augment.mixup": 0.1, "model.drop_path": 0.1, "head_lr_scale": 1.0, "checkpoint_every": 20}


@pytest.fixture(scope="module")
def fades(tmp_path_factory):
    root = tmp_path_factory.mktemp("fades")
    for kind in ("brighter", "darker"):
        for n in range(7):
            write_video(root / ("train" if n < 4 else "test") / kind / f"{n}.mp4", fading(kind, n))
    return root


@pytest.fixture(scope="module")
def video_run(tmp_path_factory, fades, trained):
    workdir = tmp_path_factory.mktemp("video")
    vit_jax.train("video", workdir, dataset=fades, init=trained, **RUN)
    return workdir


@pytest.mark.slow
def test_an_image_model_learns_the_arrow_of_time_and_counts_each_video_once(video_run, fades):
    assert metrics(video_run, "eval/accuracy")[-1] == (40, 1)
    net = vit_jax.load(video_run)
    assert (net.model.attention, net.preprocess.views) == ("divided", "2x3")
    result = vit_jax.evaluate(net, fades, batch=4)
    logits = [
        net(net.preprocess.normalize(net.preprocess.every_view(file))).mean(0)
        for file in sorted(fades.glob("test/*/*"))
    ]
    odds = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    assert result["count"] == 6
    assert_close(result["loss"], -np.log(odds[range(6), [0, 0, 0, 1, 1, 1]]).mean())


@pytest.mark.slow
def test_predict_takes_videos(video_run, fades, capsys):
    paths = [str(fades / "test/darker/4.mp4"), str(fades / "test/brighter")]
    main(["predict", str(video_run), *paths, "--json", "--views=1x2", "--frames=8"])
    lines = map(json.loads, capsys.readouterr().out.splitlines())
    assert [line["top"][0]["label"] for line in lines] == ["darker", *["brighter"] * 3]


@pytest.mark.slow
def test_a_resumed_run_ends_the_same(video_run, tmp_path):
    run = shutil.copytree(video_run, tmp_path / "run")
    shutil.rmtree(run / "checkpoints/40")
    vit_jax.train(run / "config.json", run)
    assert_trees_close(vit_jax.read_variables(run), vit_jax.read_variables(video_run), 0)


@pytest.mark.slow
def test_a_video_model_hands_on_its_clips_and_an_image_models_head_is_never_kept(
    video_run, trained, fades, tmp_path
):
    config = vit_jax.load_config("video", dataset=fades, init=video_run, stride=2)
    view = create_task(config).preprocessing
    assert (view.frames, view.stride, view.views, view.resolution) == (4, 2, "2x3", (8, 8))
    rows = (f"{file} {n % 2}\n" for n, file in enumerate(fades.glob("train/*/*")))
    (tmp_path / "train.csv").write_text("".join(rows))
    config = vit_jax.load_config("video", dataset=tmp_path, init=trained)
    assert create_task(config).description.labels == ("0", "1")


def test_augmentation_is_the_same_across_a_clips_frames(fades):
    strong = dict(color_jitter=0.5, randaugment_ops=3, erase=0.5, shift=2)
    model = {"name": "vivit", **SMALL}
    config = vit_jax.load_config("video", dataset=fades, resolution=8, model=model, augment=strong)
    task, still = create_task(config), np.repeat(fading("darker", 0)[:1], 9, 0)
    clips = np.array([task.random_view(still, np.random.default_rng(n)) for n in range(20)])
    assert clips.shape == (20, 8, 8, 8, 3) and (clips == clips[:, :1]).all()
    assert len({clip.tobytes() for clip in clips}) > 15


@pytest.mark.slow
def test_models_and_tasks_that_do_not_belong_together(video_run, trained, fades, colours, tmp_path):
    def video(**fields):
        vit_jax.train("video", tmp_path / "run", dataset=fades, **RUN | fields)

    for call, message in [
        (lambda: video(init=trained, model={"name": "vit_b16"}), "vit_b16 is a model of image"),
        (
            lambda: video(init=trained, teacher={"source": str(trained)}),
            "takes images, and the student videos",
        ),
        (lambda: video(init=trained, frames=0), "frames"),
        (lambda: video(init=trained, augment={"crop_shares": (0.5,)}), "two shares"),
        (
            lambda: vit_jax.train("finetune", tmp_path / "run", dataset=colours, init=video_run),
            "--config=video",
        ),
        (
            lambda: train_tiny(tmp_path / "run", colours, **{"model.name": "vivit"}),
            "--config=video",
        ),
    ]:
        with pytest.raises(vit_jax.UserError, match=message):
            call()
        assert not (tmp_path / "run").exists()


def test_the_recipes_flip_only_kinetics_and_timesformers_rate_falls_in_steps():
    assert not vit_jax.load_config("video").augment.flip
    for family in ("vivit", "timesformer"):
        assert vit_jax.load_config(f"video:{family}_kinetics400").augment.flip
        assert not vit_jax.load_config(f"video:{family}_ssv2").augment.flip
    config = vit_jax.load_config("video:timesformer_ssv2", total_steps=150, warmup_steps=0)
    rates = learning_rate(config)(np.array([0, 109, 110, 139, 140]))
    np.testing.assert_allclose(rates, [5e-3, 5e-3, 5e-4, 5e-4, 5e-5], rtol=1e-5)
