"""Removing attention heads."""

import json

import jax
import numpy as np
import pytest
from bert_helpers import phrases, random_bert, write_table
from helpers import SMALL, assert_close, random_images, random_net
from text_helpers import toy_pairs, write_split

import seq2seq
import seq2seq.main
import vit_jax
from seq2seq.data.targets import Targets
from vit_jax import UserError
from vit_jax.api.compressing import task_for
from vit_jax.tasks.common import pruning

IDS = np.array([[2, 5, 6, 3], [2, 7, 3, 0]], np.int32)


@pytest.fixture(scope="module")
def bert():
    return random_bert(Targets(("0", "1")), heads=4)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_table(
        tmp_path_factory.mktemp("rows") / "rows.tsv", ("text", "label"), phrases(80, 0)
    )


def check_equal_to_masking(net, *inputs):
    rng = np.random.default_rng(0)
    kept = {
        k: rng.permutation(len(x)) <= n % (len(x) - 1)
        for n, (k, x) in enumerate(pruning.heads_of(net).items())
    }
    with pruning.gated(kept):
        masked = jax.jit(lambda: net.model.apply(net.variables, *inputs))()
    small = pruning.removed(net, kept)
    assert [*map(len, pruning.heads_of(small).values())] == [*map(np.sum, kept.values())]
    assert_close(small(*inputs), masked)
    assert np.abs(net(*inputs) - masked).max() > 1e-3
    return small


def test_removing_a_vits_heads_equals_masking_them(tmp_path):
    net = random_net("vit", **SMALL | dict(width=16, heads=4, depth=2, scan=True))
    small = check_equal_to_masking(net, images := random_images(2, 8, 12, 3))
    vit_jax.export(small, tmp_path / "native")
    assert_close(vit_jax.load(tmp_path / "native")(images), small(images))
    for format, name in dict(transformers="a", timm="b", npz="c.npz").items():
        with pytest.raises(UserError):
            vit_jax.export(small, tmp_path / name, format, approximate=True)


def test_removing_a_berts_heads_equals_masking_them(bert, tmp_path):
    with pytest.raises(UserError, match="kept_heads"):
        seq2seq.export(check_equal_to_masking(bert, IDS), tmp_path, "transformers")


def test_the_least_important_go_first_and_each_attention_keeps_one():
    scores = dict(a=np.array([0.1, 0.3, 0.2]), b=np.array([0.9, 0.5, 0.7]))
    heads = {name: np.ones(3, bool) for name in scores}
    *_, kept = pruning.in_rounds(heads, 0.5, lambda _: scores)
    assert {k: x.tolist() for k, x in kept.items()} == dict(a=[0, 1, 0], b=[1, 0, 1])
    with pytest.raises(UserError, match="at least 2/6"):
        next(pruning.in_rounds(heads, 0.1, lambda _: scores))


@pytest.mark.slow
def test_importance_is_the_mean_absolute_slope_of_each_examples_loss(bert, table):
    task, heads = task_for(bert, table), pruning.heads_of(bert)
    batch, name = task.batches()[0], "encoder/block_1/attention"

    @jax.jit
    def losses(gate):
        with pruning.gated({name: gate}):
            logits = bert.model.apply(bert.variables, batch["ids"], batch["segments"])
        return -jax.nn.log_softmax(logits)[np.arange(len(logits)), batch["label"]]

    slopes = np.abs([losses(1 + x) - losses(1 - x) for x in 0.02 * np.eye(4)]).mean(1)
    assert_close(
        pruning.importance(task, bert.variables, 1)(heads)[name],
        slopes / np.linalg.norm(slopes),
        5e-3,
    )


@pytest.mark.slow
def test_the_command_gives_a_source_that_predicts_and_fine_tunes(bert, table, tmp_path, capsys):
    seq2seq.export(bert, tmp_path / "large")
    words = [
        "compress",
        f"{tmp_path}/large",
        f"{tmp_path}/small",
        "--heads=0.75",
        "--examples=16",
        "--json",
    ]
    other = write_table(
        tmp_path / "other.tsv", ("text", "label"), [(x, "ab"[y]) for x, y in phrases(40, 0)]
    )
    assert seq2seq.main.main([*words, f"--dataset={other}"]) == 2
    assert "no trained head for the labels" in capsys.readouterr().err
    assert seq2seq.main.main([*words, f"--dataset={table}"]) == 0
    before, after = json.loads(capsys.readouterr().out).values()
    assert (before["heads"], after["heads"]) == (8, 6)
    assert before["parameters"] - after["parameters"] == 2 * (4 * 32 * 8 + 3 * 8)
    assert (
        seq2seq.evaluate(tmp_path / "small", table, split="holdout")["accuracy"]
        == after["accuracy"]
    )
    seq2seq.train(
        "bert:classify",
        tmp_path / "run",
        init=tmp_path / "small",
        dataset=table,
        total_steps=1,
        max_length=12,
    )
    assert sum(seq2seq.load(tmp_path / "run").model.kept_heads) == 6


@pytest.mark.slow
def test_a_translator_loses_heads_of_all_three_kinds(tmp_path):
    data = write_split(write_split(tmp_path, "train", toy_pairs(60, 0)), "val", toy_pairs(4, 1))
    model = dict(width=16, heads=4, mlp_dim=16, encoder_depth=1, decoder_depth=2)
    seq2seq.train(
        "translate:transformer_small",
        run := tmp_path / "run",
        dataset=data,
        model=model,
        vocab_size=80,
        total_steps=2,
        warmup_steps=1,
    )
    check_equal_to_masking(seq2seq.load(run), IDS, IDS)
    assert (
        "bleu"
        in vit_jax.compress(run, tmp_path / "small", heads=0.85, dataset=data, examples=1)["after"]
    )
    assert len(seq2seq.load(tmp_path / "small").translate(["dog"])) == 1
