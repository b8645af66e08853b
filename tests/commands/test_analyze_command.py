import json
import shutil

import pytest
from helpers import slow_but, snapshot
from PIL import Image

from vit_jax.commands.analyze import KINDS
from vit_jax.main import main

FLAGS = {"attention": ["--count=1"], "hessian": ["--steps=2"], "landscape": ["--points=3"]}


@pytest.mark.parametrize("kind", slow_but(KINDS, 0, 1, 2, 3))
def test_each_kind_writes_a_figure_and_its_numbers(kind, trained, colours, tmp_path, capsys):
    if kind == "imagenet-c":
        colours = shutil.copytree(colours / "test", tmp_path / "c" / "$f_og^$" / "2").parent.parent
    words = ["analyze", kind, str(trained), f"--dataset={colours}", f"--out={tmp_path / 'out'}"]
    assert main([*words, *FLAGS.get(kind, [])]) == 0
    assert f"{kind}.png  vit: " in capsys.readouterr().out
    numbers = json.loads(
        (tmp_path / "out" / f"{kind}.json").read_text(), parse_constant=pytest.fail
    )
    assert numbers["sources"] == [str(trained)] and len(numbers) > 2
    assert len(Image.open(tmp_path / "out" / f"{kind}.png").getcolors(10**6)) > 50

    before = snapshot(tmp_path)
    assert main(words) == 2
    assert "Nothing is overwritten" in capsys.readouterr().err and snapshot(tmp_path) == before


def test_several_sources_and_photos_get_a_file_each(trained, colours, tmp_path):
    words = [str(trained), str(trained), f"--dataset={colours}", f"--out={tmp_path}", "--count=2"]
    assert main(["analyze", "attention", *words]) == 0
    names = sorted(path.stem for path in tmp_path.glob("*.png"))
    assert names == [f"attention-{a}-photo-{b}" for a in "12" for b in "12"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("atention S --dataset=D", "Did you mean 'attention'"),
        ("cka S", "Add --dataset"),
        ("cka S S S --dataset=D", "or two with each other"),
        ("cka S --dataset=D --count=3", "needs 4 or more images"),
        ("positions S --steps=3", "takes no --steps"),
        ("attention S --dataset=D --layer=1", "layers go from 0 to 0"),
        ("hessian S --dataset=digits", "not among the checkpoint's"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(
    words, message, trained, colours, tmp_path, capsys
):
    given = [
        {"S": str(trained), "--dataset=D": f"--dataset={colours}"}.get(x, x) for x in words.split()
    ]
    assert main(["analyze", *given, f"--out={tmp_path / 'out'}"]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()
