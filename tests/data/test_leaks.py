"""No scored example was trained on."""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import ROOT, photos, train_tiny
from hypothesis import given, settings
from hypothesis import strategies as st

import vit_jax
from vit_jax import UserError
from vit_jax.data import leaks
from vit_jax.data import memory as memories
from vit_jax.data.columns import Columns
from vit_jax.data.memory import Memory
from vit_jax.data.sources.layouts import open_dataset
from vit_jax.main import main
from vit_jax.models.formats.sources import read_source
from vit_jax.tasks.common import evaluating

RUN = SimpleNamespace(dataset="data", train_split=None, eval_split="holdout")
CHANGES = st.lists(
    st.tuples(
        st.sampled_from(["copy", "rename", "add", "remove"]), st.integers(0, 99), st.booleans()
    ),
    max_size=8,
)


def contents(examples):
    return {Path(file).read_bytes() for file in examples.images}


def launch(folder, saved):
    """What a run trains on and scores, and what its checkpoint says."""
    past, data = leaks.Past.of(saved, None), open_dataset(folder)
    train, held = data.knowing(past.memory_for(data.fingerprint())).for_training("holdout")
    checked = leaks.check_run(train, held, past, data.fingerprint(), RUN, is_holdout=True)
    saved = dict(memory=checked.memory.as_json, data_fingerprint=checked.fingerprint)
    return contents(train), contents(checked.scored), json.loads(json.dumps(saved))


@settings(max_examples=40)
@given(st.lists(CHANGES, min_size=2, max_size=3))
def test_however_files_are_copied_renamed_or_added_none_is_both_trained_and_scored(rounds):
    with tempfile.TemporaryDirectory() as scratch:
        folder, trained, saved, names = Path(scratch), set(), None, iter(range(1000))
        for name in ("a", "b"):
            (folder / name).mkdir()
            for _ in range(10):
                (folder / name / f"{(n := next(names))}.png").write_text(f"photo {n}")
        for changes in rounds:
            for change, place, is_a in changes:
                files, n = sorted(folder.glob("*/*")), next(names)
                old, new = files[place % len(files)], folder / "ab"[is_a] / f"{n}.png"
                actions = dict(copy=shutil.copy, rename=Path.rename, remove=lambda x, _: x.unlink())
                actions.get(change, lambda _, x: x.write_text(f"photo {x.stem}"))(old, new)
            if saved:
                whole = open_dataset(folder).split("all")
                unseen = whole.unseen(Memory.from_json(saved["memory"]))
                assert contents(unseen) == contents(whole) - trained
            train, scored, saved = launch(folder, saved)
            trained |= train
            assert not scored & trained
            assert launch(folder, saved)[:2] == (train, scored)


def test_renaming_every_file_leaves_a_runs_holdout_as_it_is(tmp_path):
    photos(tmp_path, *(f"{name}/{n}.png" for name in "ab" for n in range(20)))
    train, scored, saved = launch(tmp_path, None)
    for file in list(tmp_path.glob("*/*")):
        file.rename(file.with_stem(f"IMG_{file.stem}"))
    assert launch(tmp_path, saved)[:2] == (train, scored) and len(scored) == 8


def test_a_group_never_straddles_the_split_and_is_seen_as_a_whole(tmp_path):
    files = photos(tmp_path, *(f"{n}.png" for n in range(60)))
    rows = (f"{file.name},{n % 2},p{n // 4}" for n, file in enumerate(files))
    (table := tmp_path / "t.csv").write_text("\n".join(["file,label,patient", *rows]))
    data = open_dataset(table, columns=Columns({"group": "patient"}))
    train, held = ({int(Path(x).stem) // 4 for x in y.images} for y in data.for_training("holdout"))
    assert held and not train & held and len(train | held) == 15
    whole = data.split("all")
    assert len(whole.unseen(whole.take(np.array([0])).remembered())) == 56


def test_evaluate_leaves_out_a_trained_group_of_another_split(tmp_path):
    photos(tmp_path, "0.png", "1.png", "2.png")
    rows = "file,label,split,who\n0.png,a,train,x\n1.png,a,test,x\n2.png,a,test,y"
    (table := tmp_path / "t.csv").write_text(rows)
    data = open_dataset(table, columns=Columns({"group": "who"}))
    examples, seen = evaluating.examples_for(data.knowing(data.split("train").remembered()), "test")
    assert ([Path(x).stem for x in examples.images], seen) == (["2"], 1)


def test_a_memory_takes_a_few_bytes_an_example_and_comes_back_whole():
    rng = np.random.default_rng(0)
    trained, others = rng.integers(2**64, size=(2, 100_000), dtype=np.uint64)
    text = json.dumps(Memory.of(trained).as_json)
    memory = Memory.from_json(json.loads(text))
    assert len(text) < 5 * len(trained)
    assert memory.has_trained(trained).all() and not memory.has_trained(others).any()


def test_of_too_many_examples_the_holdout_is_remembered(monkeypatch):
    monkeypatch.setattr(memories, "MOST_EXAMPLES", 50)
    every = np.random.default_rng(0).integers(2**64, size=100, dtype=np.uint64)
    memory = Memory.from_json((Memory.of(every[:80]) | Memory.of(every[80:]).as_held()).as_json)
    assert not len(memory.trained) and memory.is_partial
    assert memory.has_trained(every).tolist() == [True] * 80 + [False] * 20


def test_evaluate_leaves_out_what_was_trained_on(trained, colours, tmp_path, capsys):
    net = vit_jax.load(trained)
    for options in ({"dataset": colours / "train"}, {"dataset": colours, "split": "holdout"}):
        with pytest.raises(UserError, match="--include-seen"):
            vit_jax.evaluate(net, **options)
    shutil.copytree(colours / "test" / "red", tmp_path / "Red")
    shutil.copy(colours / "train" / "red" / "0.png", tmp_path / "Red" / "new name.png")
    assert main(["evaluate", str(trained), f"--dataset={tmp_path}", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["count"], result["seen"]) == (4, 1)
    result = vit_jax.evaluate(net, tmp_path, include_seen=True)
    assert (result["count"], result["seen"]) == (5, 1)


@pytest.mark.parametrize(
    ("format", "name"), [("native", "a"), ("transformers", "a"), ("npz", "a.npz")]
)
def test_every_export_remembers(trained, colours, tmp_path, format, name):
    vit_jax.export(vit_jax.load(trained), tmp_path / name, format, approximate=True)
    data = evaluating.open_for(read_source(tmp_path / name).description, colours)
    assert evaluating.examples_for(data, "train", include_seen=True)[1] == 24
    assert evaluating.examples_for(data, "test")[1] == 0


def test_a_released_run_still_knows_its_training_data():
    known = read_source(ROOT / "tests/stored/1/vit").description
    data = evaluating.open_for(known, "digits")
    examples, seen = evaluating.examples_for(data, "test")
    assert (known.memory, len(examples), seen) == (None, 359, None)
    with pytest.raises(UserError, match="trained on every example"):
        evaluating.examples_for(data, "holdout")


@pytest.mark.long
def test_files_that_the_users_splits_share_are_left_out_and_counted(trained, colours, tmp_path):
    data = shutil.copytree(colours, tmp_path / "data")
    shutil.copy(data / "train/red/0.png", data / "test/red/copy.png")
    result = train_tiny(tmp_path / "run", data, total_steps=1)
    assert (result["eval/count"], result["eval/seen"]) == (7, 1)
    shutil.rmtree(data / "test")
    shutil.copytree(data / "train", data / "test")
    assert "eval/accuracy" not in train_tiny(tmp_path / "other", data, total_steps=1)


@pytest.mark.long
def test_a_fine_tuning_holds_out_nothing_that_its_init_was_trained_on(trained, colours, tmp_path):
    result = vit_jax.train(
        "finetune", tmp_path / "run", init=trained, dataset=colours, total_steps=1
    )
    assert result["eval/count"] == 7 and "best_step" not in result


@pytest.mark.long
def test_a_resume_on_grown_data_holds_out_nothing_that_it_was_trained_on(tmp_path):
    def trained_on(step):
        memory = read_source(run / "checkpoints" / step).description.memory
        return memory.has_trained(open_dataset(data).split("all").manifest.identities)

    run, data = tmp_path / "run", tmp_path / "data"
    photos(data, *(f"{name}/{name}{n}.png" for name in "abc" for n in range(10)))
    train_tiny(run, data, total_steps=2, checkpoint_every=1)
    shutil.rmtree(run / "checkpoints" / "2")
    photos(data, *(f"{name}/{name}{n}.png" for name in "abc" for n in range(10, 30)))
    result = train_tiny(run, data, total_steps=2, checkpoint_every=1)
    before, after = trained_on("1"), trained_on("2")
    assert (before.sum(), after.sum(), result["eval/count"]) == (24, 72, 18)
    assert after[before].all()
    scores = vit_jax.evaluate(vit_jax.load(run), data)
    assert (scores["count"], scores["seen"]) == (18, 72)
    assert scores["loss"] == pytest.approx(result["eval/loss"], abs=1e-5)


def test_a_released_run_resumes_on_its_own_split(tmp_path):
    """Its holdout went by names alone, and it read no column but `split`."""
    files = photos(tmp_path, *(f"{n}.png" for n in range(10)))
    files += [shutil.copy(file, file.with_stem(f"{file.stem} copy")) for file in files]
    rows = (f"{x.name},a,{'bc'[n % 2]},{('train', 'test')[n % 2]}" for n, x in enumerate(files))
    (table := tmp_path / "t.csv").write_text("\n".join(["file,label,category,set", *rows]))
    data = open_dataset(table, columns=Columns(as_released=True)).knowing(None)
    train, held = data.for_training("holdout")
    by_name = sorted(files, key=lambda file: hashlib.sha256(file.name.encode()).digest())
    assert set(held.images) == set(map(str, by_name[:4])) and data.classes == ("a",)

    def scored(fingerprint):
        past = leaks.Past.of({"data_fingerprint": fingerprint}, None)
        return leaks.check_run(train, held, past, data.fingerprint(), RUN, is_holdout=True).scored

    assert contents(scored(data.fingerprint())) == contents(held) - contents(train)
    assert not len(scored("of other data"))
