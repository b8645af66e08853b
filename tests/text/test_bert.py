import json
import shutil

import jax
import numpy as np
import pytest
from bert_helpers import RUN, phrases, pretrain, write_table, write_topics
from helpers import assert_close, assert_trees_close, metrics

import seq2seq
import vit_jax
from seq2seq.main import main
from vit_jax.models.common.shapes import abstract_variables

KINDS = ["animal", "colour"]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """No two documents are alike, or none could be held out."""
    file = write_topics(tmp_path_factory.mktemp("text") / "topics.txt")
    documents = enumerate(file.read_text().split("\n\n"))
    longer = (each + f" {each.split('.')[0]}." * (n // 2) for n, each in documents)
    file.write_text("\n\n".join(longer))
    return file


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory, text):
    pretrain(workdir := tmp_path_factory.mktemp("bert"), text, checkpoint_every=300)
    return workdir


def finetune(workdir, dataset, init, **fields):
    fields = RUN | dict(total_steps=60) | fields
    return seq2seq.train("bert:classify", workdir, dataset=dataset, init=init, **fields)


def printed(capsys, *arguments):
    capsys.readouterr()
    assert main([*map(str, arguments), "--json"]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize(
    ("name", "count"), [("bert_base", 109_482_240), ("bert_large", 335_141_888)]
)
def test_the_sizes_with_the_pooler_are_the_known_ones(name, count):
    params = abstract_variables(seq2seq.create_model(name, 30_522, num_classes=2), None)["params"]
    del params["head"]
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == count


@pytest.mark.slow
def test_pretraining_learns_both_tasks_and_the_commands_use_it(pretrained, text, capsys):
    (result,) = printed(capsys, "evaluate", pretrained, f"--dataset={text}")
    assert result["split"] == "holdout"
    assert result["token_loss"] == pytest.approx(
        metrics(pretrained, "eval/token_loss")[-1][1], abs=1e-5
    )
    late = [value for _, value in metrics(pretrained, "train/next_accuracy")[-10:]]
    assert np.mean(late) > 0.62  # Half of the random sequels have the same topic, so 0.75 at most.
    texts = ["ant bee [MASK] dog .", "Red [MASK] blue [MASK] ."]
    lines = printed(capsys, "predict", pretrained, *texts)
    filled = [[top[0]["token"] for top in line["masks"]] for line in lines]
    assert filled == [["cow"], ["green", "pink"]]


@pytest.mark.slow
def test_fine_tuning_on_words_as_labels_and_the_commands(pretrained, tmp_path, capsys):
    for seed, split in enumerate(("train", "dev")):
        rows = [(text, KINDS[n]) for text, n in phrases(50, seed)] + [("ant " * 20, "animal")]
        write_table(tmp_path / f"data/{split}.tsv", ["sentence", "label"], rows)
    write_table(tmp_path / "data/test.tsv", ["index", "sentence"], [(0, "ant")])
    last = finetune(run := tmp_path / "run", tmp_path / "data", pretrained)
    words = "evaluate", run, f"--dataset={tmp_path / 'data'}", "--batch=7"
    (result,), (whole,) = printed(capsys, *words), printed(capsys, *words, "--include-seen")
    expected = dict(accuracy=1, count=51, truncated=1, split="val", metric="accuracy")
    assert expected.items() <= whole.items() and result["count"] + result["seen"] == 51
    assert result["loss"] == pytest.approx(last["eval/loss"], abs=1e-5)
    lines = printed(capsys, "predict", run, "pink red blue", "dog ant")
    assert [line["top"][0]["label"] for line in lines] == ["colour", "animal"]
    net = seq2seq.load(run)
    for call, message in [
        (lambda: net.classify([("ant", "bee")]), "takes single texts"),
        (lambda: net.classify("ant"), "a list of texts"),
        (lambda: net.fill(["[MASK]"]), "no trained head"),
    ]:
        with pytest.raises(vit_jax.UserError, match=message):
            call()


@pytest.mark.slow
def test_regression_on_pairs_and_a_head_that_is_handed_on(pretrained, tmp_path, capsys):
    pairs = zip(phrases(200, 0), phrases(200, 1), strict=True)
    rows = [(a, b, 1000.5 + 200 * x + 100 * y) for (a, x), (b, y) in pairs]
    file = write_table(tmp_path / "scores.tsv", ["sentence1", "sentence2", "score"], rows)
    last = finetune(run := tmp_path / "run", file, pretrained, total_steps=150)
    (result,) = printed(capsys, "evaluate", run, f"--dataset={file}")
    assert (result["metric"], result["split"]) == ("spearman", "holdout")
    assert result["pearson"] == pytest.approx(last["eval/pearson"]) and result["pearson"] > 0.95
    (line,) = printed(capsys, "predict", run, "red red blue", "ant dog cow")
    assert line["value"] == pytest.approx(1200, abs=30)
    finetune(tmp_path / "next", file, run, total_steps=1, base_lr=1e-9)
    assert_trees_close(vit_jax.read_variables(tmp_path / "next"), vit_jax.read_variables(run))


@pytest.mark.slow
def test_pretraining_resumes_exactly_and_accumulation_keeps_the_loss(pretrained, text, tmp_path):
    run = shutil.copytree(pretrained, tmp_path / "run")
    shutil.rmtree(run / "checkpoints/600")
    seq2seq.train(run / "config.json", run)
    assert_trees_close(vit_jax.read_variables(run), vit_jax.read_variables(pretrained), 0)
    whole, parts = (
        pretrain(tmp_path / str(n), text, init=run, total_steps=1, accum_steps=n) for n in (1, 4)
    )
    assert_close(whole["train/loss"], whole["train/token_loss"] + whole["train/next_loss"])
    for name in ("train/loss", "train/grad_norm"):
        assert_close(parts[name], whole[name])


@pytest.mark.slow
def test_mistakes(pretrained, text, trained, tmp_path, capsys):
    run, net = tmp_path / "run", seq2seq.load(pretrained)
    table = write_table(tmp_path / "a.tsv", ["text", "label"], phrases(20, 0))
    for call, message in [
        (lambda: finetune(run, table, None), "no weights to start from"),
        (lambda: finetune(run, table, trained), "is a model of image"),
        (lambda: finetune(run, table, pretrained, max_length=17), "exceeds model.max_pos"),
        (lambda: finetune(run, table, pretrained, metric="spearman"), "Unknown metric"),
        (lambda: pretrain(run, text, eval_split="test"), "The text has: train"),
        (lambda: pretrain(run, text, model={"name": "rnn"}), "rnn gives"),
        (
            lambda: seq2seq.train("translate:rnn", run, dataset=table, init=pretrained),
            "gives token states",
        ),
        (lambda: net.fill(["ant"]), r"Text 1 has no \[MASK\]"),
        (lambda: net.fill(["ant " * 20 + "[MASK]"]), "past its first 12 tokens"),
        (lambda: net.classify(["ant"]), "bert:classify"),
    ]:
        with pytest.raises(vit_jax.UserError, match=message):
            call()
        assert not run.exists()
    assert main(["translate", str(pretrained), str(text)]) == 2
    assert "Use `predict`" in capsys.readouterr().err
    assert np.array_equal(net.encode([("ant", "[MASK]")])["segments"], [[0, 0, 0, 1, 1]])
