"""Removing attention heads, and computing in 8 bits."""

import json

import jax
import numpy as np
import pytest
from bert_helpers import SMALL as BERT
from bert_helpers import phrases, random_bert, write_table
from helpers import SMALL, assert_close, random_images, random_net
from text_helpers import toy_pairs, write_split

import seq2seq
import seq2seq.main
import vit_jax
from seq2seq.data.targets import Targets
from vit_jax import UserError
from vit_jax.api.compressing import task_for
from vit_jax.layers import int8
from vit_jax.runtime import hardware
from vit_jax.tasks.common import pruning, quantising
from vit_jax.training.task import create_task
from vit_jax.weights import tensors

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
    kept = pruning.in_rounds(heads, 0.5, lambda _: scores)
    assert {k: x.tolist() for k, x in kept.items()} == dict(a=[0, 1, 0], b=[1, 0, 1])
    with pytest.raises(UserError, match="at least 2/6"):
        pruning.in_rounds(heads, 0.1, lambda _: scores)


@pytest.mark.slow
def test_importance_is_the_mean_absolute_slope_of_each_examples_loss(bert, table):
    task, heads = task_for(bert, table), pruning.heads_of(bert)
    batch = task.batches()[0]

    @jax.jit
    def losses(gates):
        with pruning.gated(dict(zip(heads, gates, strict=True))):
            logits = bert.model.apply(bert.variables, batch["ids"], batch["segments"])
        return -jax.nn.log_softmax(logits)[np.arange(len(logits)), batch["label"]]

    slopes = np.abs([losses(1 + x) - losses(1 - x) for x in 0.02 * np.eye(8).reshape(8, 2, 4)])
    found = pruning.importance(task, bert.variables, 1)(heads)
    assert_close(
        np.ravel([*found.values()]), (slopes / np.linalg.norm(slopes, axis=0)).sum(1), 5e-3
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
    seq2seq.compress(tmp_path / "small", tmp_path / "both", int8=True)
    both = seq2seq.load(tmp_path / "both")
    assert both.model.int8 and both.model.kept_heads and len(both.translate(["dog"])) == 1


def integers_and_scales(x, axis):
    scales = np.abs(x).max(axis, keepdims=True) / 127
    return np.round(x / scales).astype(int), scales


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_a_product_is_that_of_the_integers_and_its_gradient_that_of_the_rounded_values(
    platform, monkeypatch
):
    monkeypatch.setattr(
        hardware, "platform", lambda: platform if jax.default_backend() == "cpu" else "gpu"
    )
    x, kernel = random_images(2, 5, 3, 4), random_images(3, 4, 6, seed=1)
    (a, of_a), (b, of_b) = integers_and_scales(x, (2, 3)), integers_and_scales(kernel, (0, 1))
    found, pull = jax.jit(lambda: jax.vjp(lambda *x: int8.product(*x, 2), x, kernel))()
    assert_close(found, np.tensordot(a, b, 2) * of_a[..., 0] * of_b[0], 1e-4)
    assert np.abs(found - np.tensordot(x, kernel, 2)).max() > 1e-3
    of_x, of_kernel = pull(slope := random_images(2, 5, 6, seed=2))
    assert_close(of_x, np.einsum("nto,hdo->nthd", slope, b * of_b), 1e-4)
    assert_close(of_kernel, np.einsum("nto,nthd->hdo", slope, a * of_a), 1e-4)


def test_an_8_bit_vit_is_a_quarter_of_the_size_and_exports_without_loss(tmp_path):
    net = random_net("vit", **SMALL | dict(width=256, mlp_dim=512, heads=4, depth=1))
    before, after = vit_jax.compress(net, tmp_path / "small", int8=True).values()
    stored = tensors.read(tmp_path / "small/model.safetensors")
    assert sum(x.nbytes for x in stored.values()) == after["bytes"] < 0.28 * before["bytes"]
    small, images = vit_jax.load(tmp_path / "small"), random_images(2, 8, 12, 3)
    gap = np.linalg.norm(small(images) - net(images)) / np.linalg.norm(net(images))
    assert 1e-4 < gap < 0.05 and small.model.int8

    vit_jax.export(small, tmp_path / "again")
    np.testing.assert_equal(tensors.read(tmp_path / "again/model.safetensors"), stored)
    vit_jax.export(small, tmp_path / "program", "stablehlo")
    content = (tmp_path / "program/model.stablehlo").read_bytes()
    assert len(content) < 0.35 * before["bytes"]
    images = random_images(2, *small.preprocess.shape)
    assert_close(jax.export.deserialize(content).call(images), small(images), 0.02)
    for format, name in dict(transformers="a", timm="b", npz="c.npz").items():
        with pytest.raises(UserError):
            vit_jax.export(small, tmp_path / name, format, approximate=True)


def test_an_8_bit_bert_does_not_depend_on_padding_or_on_its_batch(bert, tmp_path):
    small = quantising.rounded(bert)
    assert_close(small(IDS)[1:], small(IDS[1:, :3]))
    with pytest.raises(UserError, match="int8"):
        seq2seq.export(small, tmp_path, "transformers")


def test_compress_says_what_it_lacks(bert, tmp_path):
    resnet = random_net("resnet", depths=(1,), width=4)
    for net, options, message in (
        (bert, {}, "--heads=SHARE, --int8, or both"),
        (bert, dict(heads=0.5), "Add --dataset"),
        (resnet, dict(int8=True), "8 bits, but not this resnet"),
        (resnet, dict(heads=0.5, dataset="digits"), "but not from this resnet"),
    ):
        with pytest.raises(UserError, match=message):
            vit_jax.compress(net, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_training_in_8_bits_learns_and_keeps_its_score_when_stored(table, tmp_path):
    model = BERT | dict(name="bert_tiny", int8=True)
    fields = dict(model=model, dataset=table, total_steps=60, base_lr=3e-3, max_length=12)
    assert seq2seq.train("bert:classify", tmp_path / "run", **fields)["eval/accuracy"] == 1
    run = seq2seq.load(tmp_path / "run")
    seq2seq.export(run, tmp_path / "whole")  # Its weights are not yet rounded, and stay so.
    np.testing.assert_equal(seq2seq.load(tmp_path / "whole").arrays(), run.arrays())
    before, after = seq2seq.compress(run, tmp_path / "small", int8=True, dataset=table).values()
    assert after["accuracy"] == 1 and after["bytes"] < before["bytes"] / 2


def test_a_trained_model_goes_on_in_8_bits_if_the_config_says_so(bert, table):
    fields = dict(init=bert, dataset=table, max_length=12, model=dict(int8=True, width=64))
    model = create_task(vit_jax.load_config("bert:classify", **fields)).model
    assert model.int8 and model.width == bert.model.width
