import json

import numpy as np
import pytest
from helpers import train_tiny
from PIL import Image
from tfds_helpers import prepare

import vit_jax
from vit_jax.data.dataset import Dataset, Entries
from vit_jax.data.sources.layouts import open_dataset
from vit_jax.main import main
from vit_jax.tasks.classification.scoring import mean_average_precision

CHANNELS = ("red", "green", "blue")


def read(folder, text):
    for name in "abc":
        (folder / f"{name}.png").touch()
    (folder / "labels.csv").write_text(text)
    data = open_dataset(folder)
    rows = (np.ravel(label) for _, label in map(data.splits["all"].__getitem__, range(3)))
    return data.multi_label, [sorted(data.classes[index] for index in row) for row in rows]


@pytest.mark.parametrize(
    "text",
    [
        "file,labels\na.png,cat;dog\nb.png,dog\nc.png,\n",
        "file;Labels\na.png;cat, dog,\nb.png;dog\nc.png\n",
        "file,classes\na.png,cat|dog|cat\nb.png,dog\nc.png,\n",
        "image_name,tags\na.png,cat dog\nb.png,dog\nc.png,\n",
        "file,labels\na.png,\"['cat', 'dog']\"\nb.png,['dog']\nc.png,[]\n",
        'file\tlabels\na.png\t["cat", "d\\u006fg"]\nb.png\t["dog"]\nc.png\t[]\n',
        "file,cat,dog\na.png,1,1\nb.png,0,1\nc.png,0,0\n",
        ",file,cat,note,dog,fold\n0,a.png,1.0,x,TRUE,0\n1,b.png,0.0,,TRUE,1\n2,c.png,0,,FALSE,2\n",
    ],
)
def test_every_way_to_write_several_labels_gives_the_same(tmp_path, text):
    assert read(tmp_path, text) == (True, [["cat", "dog"], ["dog"], []])


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (("sea lion", "lion", "cat"), (False, [["sea lion"], ["lion"], ["cat"]])),
        (("cat dog", "dog", "cat"), (True, [["cat", "dog"], ["dog"], ["cat"]])),
        (("03 12", "4", "4"), (True, [["12", "3"], ["4"], ["4"]])),
        (('"a, b|c"', "sea lion", "c"), (True, [["a, b", "c"], ["sea lion"], ["c"]])),
    ],
)
def test_spaces_and_commas_within_names(tmp_path, cells, expected):
    rows = "".join(f"{name}.png,{cell}\n" for name, cell in zip("abc", cells, strict=True))
    assert read(tmp_path, "file,labels\n" + rows) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,cat,dog\na.png,1,1\nb.png,-1,1\nc.png,0,0\n", "line 3: .* 'cat' is neither 0 nor 1"),
        ("file,labels\na.png,\nb.png,\nc.png,\n", "No row .* has a label"),
        ("file,labels\na.png,cat,dog\nb.png,cat\nc.png,cat\n", "line 2 has 3 cell"),
        ("file,labels\na.png,cat\nb.png,\nc.png,dog\n", "no row with several.* `label`"),
    ],
)
def test_unclear_tables_are_refused(tmp_path, text, message):
    with pytest.raises(vit_jax.UserError, match=message):
        read(tmp_path, text)


def test_the_holdout_leaves_every_class_an_example():
    names = [("common",)] * 20 + [("common", f"rare {n // 2}") for n in range(9)] + [()] * 5
    data = Dataset.from_names("x", {"all": Entries(np.arange(34).reshape(-1, 1, 1, 1), names)})
    rest, held = data.for_training("holdout")
    assert (len(rest.classes_present()), len(held)) == (6, 4 + 4 + 1)
    assert rest.relabel(np.arange(6)[::-1])[len(rest) - 1][1].size == 0


def test_mean_average_precision_by_hand_without_absent_classes():
    scores = np.array([[0.9, 0.1, 0.5], [0.8, 0.2, 0.5], [0.7, 0.3, 0.5], [0.6, 0.4, 0.5]])
    labels = np.array([[1, 1, 0], [0, 0, 0], [1, 0, 0], [0, 0, 0]], bool)
    assert mean_average_precision(scores, labels) == pytest.approx(((1 + 2 / 3) / 2 + 1 / 4) / 2)
    assert np.isnan(mean_average_precision(scores * np.nan, labels))


@pytest.fixture(scope="module")
def lights(tmp_path_factory):
    """Each image is labelled with the channels that are on. 7 of the 23 are for testing."""
    root, examples = tmp_path_factory.mktemp("lights"), []
    for n in range(23):
        on = [n >> bit & 1 for bit in range(3)]
        Image.new("RGB", (12, 8), tuple(30 + n + 180 * bit for bit in on)).save(root / f"{n}.png")
        names = [name for name, bit in zip(CHANNELS, on, strict=True) if bit]
        examples.append((f"{n}.png", names, "test" if n >= 16 else "train"))
    rows = [f"{file},{';'.join(names)},{split}" for file, names, split in examples]
    (root / "labels.csv").write_text("\n".join(["file,labels,split", *rows]))
    return root, examples


@pytest.mark.slow
def test_train_evaluate_and_predict(tmp_path, lights, capsys):
    root, _ = lights
    result = train_tiny(tmp_path, root, total_steps=40, checkpoint_every=40)
    assert (result["eval/map"], result["eval/count"]) == (1, 7)
    assert result["eval/precision_at_1"] == pytest.approx(6 / 7), "One image has no label."
    assert (tmp_path / "best").exists()

    assert main(["evaluate", str(tmp_path), f"--dataset={root}", "--batch=4", "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores.pop("seen") == 0
    assert scores == pytest.approx({name: result[f"eval/{name}"] for name in scores}, abs=1e-5)
    assert main(["predict", str(tmp_path), str(root / "21.png"), "--json"]) == 0
    top = json.loads(capsys.readouterr().out)["top"]
    assert {each["label"] for each in top if each["probability"] > 0.6} == {"red", "blue"}


def test_softmax_and_few_shot_are_refused(tmp_path, lights):
    with pytest.raises(vit_jax.UserError, match="several labels an image"):
        train_tiny(tmp_path, lights[0], loss="softmax")
    with pytest.raises(vit_jax.UserError, match="one label an image"):
        train_tiny(tmp_path, lights[0], **{"fewshot.shots": 1})


def test_a_tfds_sequence_of_labels(tmp_path, lights):
    root, examples = lights

    def features(kinds):
        labels = kinds.Sequence(kinds.ClassLabel(names=CHANNELS))
        return kinds.FeaturesDict({"image": kinds.Image(), "labels": labels})

    rows = [{"image": str(root / file), "labels": names} for file, names, _ in examples[:8]]
    secret = [row | {"labels": []} for row in rows]
    data = open_dataset(prepare(tmp_path, "lights", features, dict(train=rows, test=secret)))
    assert data.multi_label and data.first_split("test") == "holdout"
    found = [[data.classes[index] for index in data.split("train")[n][1]] for n in range(8)]
    assert sorted(found) == sorted(row["labels"] for row in rows)
