import copy
import json
import shutil

import numpy as np
import pytest
from bert_helpers import random_bert
from helpers import SMALL, assert_close, random_net
from PIL import Image
from sklearn.neighbors import KNeighborsClassifier

import vit_jax
from vit_jax.main import main
from vit_jax.tasks.classification.fewshot import vote


@pytest.fixture(scope="module")
def net(trained):
    return vit_jax.load(trained)


def test_embeddings_are_the_headless_models_output_for_any_kind_of_input(net, trained, colours):
    files = sorted((colours / "train").glob("*/*.png"))
    expected = vit_jax.load(trained, num_classes=0)(np.stack([*map(net.preprocess, files)]))
    pictures = [*map(Image.open, files)]
    for inputs in (colours / "train", iter(files), pictures, np.stack(pictures)):
        assert_close(net.embed(inputs), expected)
    with pytest.raises(vit_jax.UserError, match=r"use net\.predict"):
        net([files[0]])


def test_a_segmenter_and_a_bert_embed_too(colours):
    segmenter = random_net("setr_naive_vit", **SMALL, decoder_width=4)
    images = segmenter.preprocess(file := colours / "test/red/0.png")[None]
    assert_close(segmenter.embed(file), segmenter.feature_maps(images)[-1].mean((1, 2)))
    assert "data:image/jpeg" in segmenter.predict(file)._repr_html_()
    bert, texts = random_bert(None), ["ant bee cow dog", "red"]
    alone = bert.model.apply(bert.variables, **bert.encode(texts[1:]), method="encode")
    assert_close(bert.embed(texts)[1], alone[0].mean(0))


def test_search_finds_the_same_in_a_folder_and_in_its_embeddings(
    trained, colours, tmp_path, capsys
):
    shutil.copytree(colours / "train", photos := tmp_path / "photos")
    (photos / "broken.png").write_text("no")
    out, query = tmp_path / "all.npz", str(photos / "red/3.png")
    embed = ["embed", str(trained), str(photos), f"--out={out}"]
    assert main(embed) == 2 and "The others are in" in capsys.readouterr().err
    assert np.load(out)["embeddings"].shape == (24, 16) and query in np.load(out)["files"]
    assert main(embed) == 2 and "Nothing is overwritten" in capsys.readouterr().err
    found = []
    for among in (photos, out):
        assert main(["search", str(trained), query, f"--in={among}", "--top-k=3", "--json"]) == 0
        found.append([*map(json.loads, capsys.readouterr().out.splitlines())])
    assert found[0] == found[1] and all("/red/" in each["file"] for each in found[0])
    assert found[0][0]["file"] == query and found[0][0]["similarity"] == pytest.approx(1, abs=1e-5)
    assert main(["search", str(trained / "checkpoints/6"), query, f"--in={out}"]) == 2
    assert "another model" in capsys.readouterr().err


def test_a_notebook_shows_results_as_pictures(net, colours, tmp_path):
    shutil.copy(colours / "test/red/0.png", file := tmp_path / "<i>.png")
    results = net.predict([file, Image.open(file)])
    shown = results._repr_html_()
    assert shown.count("data:image/jpeg") == 2 and "&lt;i&gt;" in shown and "None" not in shown
    assert type(copy.deepcopy(results)) is list and json.loads(json.dumps(results)) == results
    assert vit_jax.search(net, file, colours / "test")._repr_html_().count("<img") == 5


def test_the_neighbours_vote_as_scikit_learns_do():
    rng = np.random.default_rng(0)
    known, labels, queries = (
        rng.normal(size=(90, 6)),
        rng.integers(4, size=90),
        rng.normal(size=(300, 6)),
    )
    theirs = KNeighborsClassifier(7, metric="cosine", weights=lambda x: np.exp((1 - x) / 0.07))
    assert np.array_equal(
        vote(known, labels, queries, 7), theirs.fit(known, labels).predict(queries)
    )


def test_evaluate_scores_a_model_without_a_head_by_its_neighbours(trained, colours):
    net = vit_jax.load(trained, num_classes=0)
    result = vit_jax.evaluate(net, colours, neighbours=3)
    assert result == dict(accuracy=1, neighbours=3, count=7, seen=0)
    assert "3-nearest-neighbour accuracy" in next(iter(net.summary(result)))
    with pytest.raises(vit_jax.UserError, match="only 24 training examples"):
        vit_jax.evaluate(net, colours, neighbours=25)
