"""A file that cannot be read: in training, in evaluation and in prediction."""

import errno
import json
import shutil

import numpy as np
import pytest
from helpers import metrics, train_tiny

import vit_jax
from vit_jax import UserError
from vit_jax.data.loader import training_batches
from vit_jax.data.unreadable import tolerance, tolerating
from vit_jax.main import main


def stream(broken, share=0.1, cause=None, steps=range(10)):
    def read(number, rng):
        if number in broken:
            raise UserError(f"Cannot read {number}.") from cause
        return {"number": number, "noise": rng.random()}

    with tolerating(share):
        batches = training_batches(range(40), read, batch=8, seed=0)
        found = {step: np.stack(list(batches[step].values()), 1) for step in steps}
        return np.concatenate([found[step] for step in sorted(found)]), tolerance()


def test_a_replacement_depends_on_its_place_alone(capsys):
    (sound, _), (mended, counted) = stream(()), stream({3, 17})
    is_broken = np.isin(sound[:, 0], [3, 17])
    np.testing.assert_array_equal(mended[~is_broken], sound[~is_broken])
    assert is_broken.sum() == 4 and not np.isin(mended[:, 0], [3, 17]).any()
    assert capsys.readouterr().err.count("Another example takes its place") == 2
    assert (counted.replaced_before(0), counted.replaced_before(5)) == (0, 2)
    np.testing.assert_array_equal(stream({3, 17}, steps=range(9, -1, -1))[0], mended)


def test_too_many_or_a_fault_of_the_machine_stop_the_run():
    stream({1, 2, 3, 4})
    with pytest.raises(UserError, match=r"makes \d unreadable of 40.*max_unreadable \(0.1\)"):
        stream({1, 2, 3, 4, 5})
    for share, cause in ((0, None), (1, OSError(errno.ESTALE, "Stale")), (1, TimeoutError())):
        with pytest.raises(UserError, match=r"^Cannot read 3\.$"):
            stream({3}, share, cause)
    with pytest.raises(UserError, match="Cannot read"):
        stream(range(40), share=1)


@pytest.fixture
def damaged(colours, tmp_path):
    root = shutil.copytree(colours, tmp_path / "data")
    for file in (root / "train/red/3.png", root / "test/green/1.png"):
        file.write_bytes(file.read_bytes()[:200])
    return root


def test_a_run_names_and_counts_them_and_goes_on(damaged, tmp_path, capsys):
    result = train_tiny(tmp_path / "run", damaged, **{"fewshot.shots": 2})
    assert (result["eval/count"], result["eval/unreadable"], result["eval/accuracy"]) == (6, 1, 1)
    assert metrics(tmp_path / "run", "train/unreadable")[-1] == (12, 1)
    said = capsys.readouterr().err
    assert said.count("red/3.png") == said.count("green/1.png") == 1


def test_evaluate_gives_no_figure_for_part_of_a_split(trained, damaged):
    with pytest.raises(UserError, match=r"Cannot read the image .*green/1\.png"):
        vit_jax.evaluate(vit_jax.load(trained), damaged)


def test_predict_goes_on_and_fails_at_the_end(trained, damaged, capsys):
    assert main(["predict", str(trained), str(damaged / "test"), "gone.png", "--json"]) == 2
    printed, said = capsys.readouterr()
    lines = [json.loads(line) for line in printed.splitlines()]
    assert len(lines) == 6 and all(f"/{x['top'][0]['label']}/" in x["file"] for x in lines)
    assert "Could not read 2 of 8" in said and "green/1.png" in said and "gone.png" in said
    assert main(["predict", str(trained), str(damaged / "test/green/1.png")]) == 2
    assert "truncated" in capsys.readouterr().err
