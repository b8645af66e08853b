import json
import shutil

import numpy as np
import pytest
from helpers import assert_trees_close, metrics, random_images
from sound_helpers import tone, write_sound
from video_helpers import fading, write_video

import vit_jax
from vit_jax.main import main

MODEL = dict(latents=4, width=16, cross_attends=1, depth=1, cross_width=16)
RUN = dict(model=MODEL, batch=8, total_steps=60, optimizer="adamw", base_lr=0.01)
RUN |= dict(checkpoint_every=30)


def write_classes(root, write):
    for name in ("high", "low"):
        for n in range(7):
            (folder := root / ("train" if n < 5 else "test") / name).mkdir(
                parents=True, exist_ok=True
            )
            write(folder, name == "high", n)
    return root


def recording(folder, is_high, n):
    rate, (suffix, codec) = 8000 * (1 + n % 2), [("wav", "pcm_s16le"), ("flac", "flac")][n % 2]
    samples = tone((2500 if is_high else 400) + 20 * n, 0.1 + 0.03 * n, rate)
    write_sound(folder / f"{n}.{suffix}", samples, rate, codec)


def cloud(folder, is_high, n):
    points = random_images(20 + 4 * n, 3, seed=n) * [1, 1, 5 if is_high else 0.1]
    np.save(folder / f"{n}.npy", points) if n % 2 else np.savetxt(folder / f"{n}.xyz", points)


def video(folder, is_high, n):
    sound = tone(2500 if is_high else 400, 0.4)
    write_video(folder / f"{n}.mp4", fading("darker", n), sound=sound)


@pytest.fixture(scope="module")
def tones(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("tones"), recording)


@pytest.fixture(scope="module")
def audio_run(tmp_path_factory, tones):
    vit_jax.train("perceiver:audio", run := tmp_path_factory.mktemp("run"), dataset=tones, **RUN)
    return run


def check_commands(run, data, capsys):
    assert metrics(run, "eval/accuracy")[-1] == (60, 1)
    main(["evaluate", str(run), f"--dataset={data}", "--json"])
    main(["predict", str(run), str(data / "test"), "--json"])
    result, *lines = map(json.loads, capsys.readouterr().out.splitlines())
    assert (result["accuracy"], result["count"]) == (1, 4)
    assert [line["top"][0]["label"] for line in lines] == ["high", "high", "low", "low"]
    loss = -np.log([line["top"][0]["probability"] for line in lines]).mean()
    assert [loss, result["loss"]] == pytest.approx([metrics(run, "eval/loss")[-1][1]] * 2, abs=1e-4)


@pytest.mark.slow
def test_recordings_go_through_the_commands(audio_run, tones, capsys):
    check_commands(audio_run, tones, capsys)
    net = vit_jax.load(audio_run)
    assert (net.preprocess.rate, net.preprocess.seconds) == (8000, 0.3)
    assert net(net.preprocess(tone(2600, 0.2, 8000))[None]).argmax() == 0


@pytest.mark.parametrize(
    ("recipe", "write", "fields"),
    [
        ("points", cloud, dict(points=32)),
        ("audio", recording, {"audio.mels": 0}),
        (
            "audio_video",
            video,
            {"resolution": 8, "frames": 2, "views": "2x1", "audio.seconds": 0.2},
        ),
    ],
)
@pytest.mark.slow
def test_other_inputs_go_through_the_commands(tmp_path, capsys, recipe, write, fields):
    data = write_classes(tmp_path / "data", write)
    vit_jax.train(f"perceiver:{recipe}", tmp_path / "run", dataset=data, **RUN | fields)
    check_commands(tmp_path / "run", data, capsys)


@pytest.mark.slow
def test_a_run_resumes_exactly_and_starts_another(audio_run, tones, tmp_path):
    run = shutil.copytree(audio_run, tmp_path / "run")
    shutil.rmtree(run / "checkpoints/60")
    vit_jax.train(run / "config.json", run)
    assert_trees_close(vit_jax.read_variables(run), vit_jax.read_variables(audio_run), 0)
    fields = dict(dataset=tones, init=run, total_steps=1, base_lr=1e-9)
    vit_jax.train("perceiver:audio", tmp_path / "next", **fields)
    assert_trees_close(vit_jax.read_variables(tmp_path / "next"), vit_jax.read_variables(run))


@pytest.mark.slow
def test_what_does_not_belong_together(audio_run, tones, trained, colours, tmp_path):
    def train(recipe, **fields):
        return lambda: vit_jax.train(recipe, tmp_path / "run", **fields)

    for call, message in [
        (train("perceiver:audio", dataset=colours), "recordings"),
        (train("perceiver:audio", dataset=tones, init=trained), "a model of image"),
        (train("perceiver:audio", dataset=tones, model={"name": "vit_b16"}), "not of audio"),
        (train("finetune", dataset=colours, init=audio_run), "a model of audio"),
        (lambda: vit_jax.load(audio_run, resolution=32), "resolution is not for"),
        (lambda: vit_jax.load(audio_run)(np.zeros((1, 28, 20), np.float32)), "net.preprocess"),
    ]:
        with pytest.raises(vit_jax.UserError, match=message):
            call()
        assert not (tmp_path / "run").exists()
