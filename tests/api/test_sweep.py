import json

import pytest
from helpers import TINY_RUN, metrics, snapshot, tiny_command

import vit_jax
from vit_jax.main import main

SHARED = {name: value for name, value in TINY_RUN.items() if name != "base_lr"}


@pytest.mark.long
def test_a_sweep_outlives_a_diverged_trial_picks_by_validation_and_resumes(
    colours, tmp_path, capsys
):
    flags = [x for x in tiny_command(tmp_path / "sweep", colours)[1:] if "base_lr" not in x]
    command = ["sweep", *flags, "--grid", "base_lr=1e30,0,0.02", "--json"]
    assert main(command) == 0
    result = json.loads(capsys.readouterr().out)
    diverged, idle, good = result["trials"]
    assert (
        diverged["diverged"] and idle["score"] < good["score"] and result["best"] == good["workdir"]
    )
    assert {count for _, count in metrics(result["best"], "eval/count")} == {6}  # `test` has 7.
    before = snapshot(result["best"])
    assert main(command) == 0
    assert json.loads(capsys.readouterr().out) == result and snapshot(result["best"]) == before

    assert main(["compare", str(tmp_path / "sweep"), f"--report={tmp_path / 'page'}"]) == 0
    header, *rows = capsys.readouterr().out.splitlines()
    assert header.split()[:2] == ["run", "accuracy"] and "base_lr" in header and len(rows) == 3
    assert (tmp_path / "page/index.html").read_text().count("data:image/png") == 4


@pytest.mark.parametrize(
    ("grid", "more", "message"),
    [
        ({}, {}, "needs a grid"),
        ({"base_lr": 0.1}, {}, "list of values"),
        ({"base_lr": [0.1, -1]}, {}, "base_lr"),
        ({"base_rl": [0.1]}, {}, "Did you mean 'base_lr'"),
        ({"batch": [4]}, {}, "both in the grid"),
        ({"dataset": ["a", "b"]}, {}, "cannot be compared"),
        ({"base_lr": [0.1]}, {"eval_split": "test"}, "picks by validation"),
    ],
)
def test_a_bad_sweep_is_refused_before_its_first_trial(grid, more, message, colours, tmp_path):
    with pytest.raises(vit_jax.UserError, match=message):
        vit_jax.sweep("pretrain:digits", tmp_path, grid, dataset=colours, **SHARED, **more)
    assert not snapshot(tmp_path)


def test_compare_shows_what_differs_and_the_scores_of_each_runs_model(trained, tmp_path, capsys):
    config = json.loads((trained / "config.json").read_text())
    changes = dict(base_lr=0.5, log_every=7, use_best=True, eval_split="<b>")
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    lines = [{"step": 3, "eval/accuracy": 0.75}, {"step": 9, "eval/accuracy": 0.5}]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(x) + "\n" for x in lines))
    for step in "39":
        (tmp_path / "checkpoints" / step).mkdir(parents=True)
    (tmp_path / "best").write_text("checkpoints/3")
    first, second = vit_jax.compare([trained, tmp_path], report=tmp_path / "page")["runs"]
    assert second["fields"] == dict(base_lr=0.5, eval_split="<b>", use_best=True)
    assert (second["step"], second["scored_step"], second["scores"]) == (9, 3, {"accuracy": 0.75})
    assert first["scores"]["accuracy"] == metrics(trained, "eval/accuracy")[-1][1]
    assert "scores are of different examples" in capsys.readouterr().err
    assert "<b>" not in (tmp_path / "page/index.html").read_text()
    with pytest.raises(vit_jax.UserError, match="Nothing is overwritten"):
        vit_jax.compare([trained], report=tmp_path / "page")
    with pytest.raises(vit_jax.UserError, match="is no workdir"):
        vit_jax.compare([tmp_path / "page"])
