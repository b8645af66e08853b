import dataclasses
import json

import jax
import numpy as np
import pytest
from helpers import assert_trees_close, snapshot, write_class_folders, write_native

import vit_jax
from vit_jax.main import main
from vit_jax.models.formats.sources import read_source
from vit_jax.weights import native, tensors


@pytest.fixture
def variant(tmp_path, trained):
    """Writes the trained model with another head or description, and gives its folder."""
    stored = read_source(trained)

    def write(name, bias=(0, 0, 0), arrays=None, **changes):
        arrays = stored.arrays | {"params/head/bias": np.float32(bias)} | (arrays or {})
        write_native(tmp_path / name, dataclasses.replace(stored.description, **changes), arrays)
        return tmp_path / name

    write.stored = stored
    return write


def test_a_uniform_soup_is_the_mean_and_a_source(tmp_path, trained):
    sources, out = [trained / "checkpoints/6", trained], tmp_path / "deep/soup"
    assert main(["soup", *map(str, sources), f"--out={out}"]) == 0
    mean = jax.tree.map(lambda a, b: (a + b) / 2, *map(vit_jax.read_variables, sources))
    net = vit_jax.load(out)
    assert_trees_close(net.variables, mean, 1e-7)
    assert (net.labels, net.preprocess) == (
        ["blue", "green", "red"],
        vit_jax.load(trained).preprocess,
    )
    assert [path.name for path in out.parent.iterdir()] == ["soup"]


def test_a_greedy_soup_starts_from_the_best_and_keeps_what_does_not_hurt(variant, capsys):
    sources = [variant("bad", (99, 0, 0)), variant("a", (0, 0.2, 0)), variant("b", (0, 0.4, 0))]
    out = sources[0].parent / "soup"
    data = write_class_folders(out.parent / "data", {"blue": 5, "green": 5, "red": 5}, seed=2)
    flags = [f"--out={out}", "--greedy", f"--dataset={data}", "--json"]
    assert main(["soup", *map(str, sources), *flags]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["split"], result["metric"], result["score"]) == ("holdout", "accuracy", 1)
    assert [each["kept"] for each in result["ingredients"]] == [False, True, True]
    assert result["ingredients"][0]["score"] == pytest.approx(1 / 3)
    assert read_source(out).arrays["params/head/bias"].tolist() == pytest.approx([0, 0.3, 0])


def test_what_does_not_match_is_refused_by_name(tmp_path, variant, trained):
    known = variant.stored.description
    unlike = {
        r"class 0 \(blue and red\)": dict(labels=("red", "green", "blue")),
        r"activation \(gelu_tanh and relu\)": dict(options=known.options | {"activation": "relu"}),
        r"mean \(": dict(preprocessing=dataclasses.replace(known.preprocessing, mean=0.4)),
        r"head/bias \(\(3,\) and \(2,\)\)": dict(bias=(0, 0)),
        "not finite": dict(bias=(np.nan, 0, 0)),
    }
    for number, (message, changes) in enumerate(unlike.items()):
        with pytest.raises(vit_jax.UserError, match=message):
            vit_jax.soup([trained, variant(str(number), **changes)], tmp_path / "soup")
    assert not (tmp_path / "soup").exists()
    regularised = variant("dropout", options=known.options | {"dropout": 0.3})
    assert len(vit_jax.soup([trained, regularised], tmp_path / "soup")["ingredients"]) == 2


def test_unrelated_weights_are_refused(tmp_path, variant, trained):
    rng = np.random.default_rng(0)
    arrays = {name: rng.permuted(x) for name, x in variant.stored.arrays.items()}
    with pytest.raises(vit_jax.UserError, match="little in common"):
        vit_jax.soup([trained, variant("other", arrays=arrays)], tmp_path / "soup")


def test_mistakes_are_named_and_nothing_is_overwritten(tmp_path, trained, colours):
    before, two = snapshot(trained), [trained, trained]
    for sources, out, options, message in (
        (two, trained, {}, "Nothing is overwritten"),
        (two, trained / "config.json", {}, "exists, and is a file"),
        ([trained], tmp_path, {}, "at least two"),
        (str(trained), tmp_path, {}, "at least two"),
        (two, tmp_path, dict(greedy=True), "--dataset"),
        (two, tmp_path, dict(greedy=True, dataset=colours), "tuning on it"),
    ):
        with pytest.raises(vit_jax.UserError, match=message):
            vit_jax.soup(sources, out, **options)
    assert snapshot(trained) == before and not snapshot(tmp_path)


@pytest.mark.parametrize(
    ("file", "harm", "message"),
    [
        (tensors.FILE, lambda data: data[:-1] + bytes([data[-1] ^ 1]), "wrong checksum"),
        (tensors.FILE, lambda data: data[:-9], "is damaged"),
        (native.METADATA_FILE, lambda data: data.replace(b"blue", b"blau"), "fails its checksum"),
        (
            native.METADATA_FILE,
            lambda data: data.replace(b'version": 1', b'version": 9'),
            "Upgrade",
        ),
    ],
)
def test_damage_to_the_folder_is_found(variant, file, harm, message):
    path = variant("model") / file
    path.write_bytes(harm(path.read_bytes()))
    with pytest.raises(vit_jax.UserError, match=message):
        vit_jax.load(path.parent)


def test_a_soup_in_a_bucket(bucket, trained):
    vit_jax.soup([trained, trained], out := f"{bucket.url}/soup")
    assert_trees_close(read_source(out).arrays, read_source(trained).arrays, 0)
    with pytest.raises(vit_jax.UserError, match="Nothing is overwritten"):
        vit_jax.soup([trained, trained], out)
