"""TinyBERT's distillation, for BERT, the translator and the ViT."""

import json
import shutil

import jax
import numpy as np
import pytest
from bert_helpers import SMALL, phrases, random_bert, write_table
from contract import check_contract
from helpers import assert_close
from text_helpers import toy_pairs, write_split

import seq2seq
import vit_jax
from seq2seq.data.targets import Targets
from vit_jax import UserError
from vit_jax.core.trees import replace_leaves
from vit_jax.training.task import create_task

STUDENT = SMALL | dict(width=16, attention_dropout=0.0)
KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    file = tmp_path_factory.mktemp("rows") / "rows.tsv"
    return write_table(file, ("text", "label"), phrases(80, 0))


@pytest.fixture(scope="module")
def teacher():
    return random_bert(Targets(("1", "0")), depth=4)


def fields_for(teacher, table, **model):
    return dict(dataset=table, max_length=12, model=STUDENT | model, teacher=dict(source=teacher))


def layers_of(model, variables, ids):
    """The states and the scores of one text without padding, from the definitions."""
    logits, seen = jax.jit(lambda: model.apply(variables, ids, capture_intermediates=True))()
    seen = jax.device_get(seen["intermediates"])
    blocks = [seen["encoder"][f"block_{n}"] for n in range(model.depth)]
    states = [seen["embedding"]["__call__"][0][0], *(block["output"][0] for block in blocks)]
    pairs = [[x["attention"][name]["__call__"][0][0] for name in ("query", "key")] for x in blocks]
    scores = [np.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[-1]) for q, k in pairs]
    return states, scores, np.asarray(jax.nn.softmax(logits[0]))


def test_the_losses_are_the_papers_and_come_in_two_phases(teacher, table):
    fields = fields_for(teacher, table) | dict(total_steps=10, dtype="float32")
    task = create_task(vit_jax.load_config("bert:distil", **fields))
    variables = replace_leaves(jax.jit(task.init)(KEY), task.pretrained())
    variables["params"] = jax.tree.map(lambda x: x + 0.3 * np.sin(999 * x), variables["params"])
    ids = np.array([[2, 5, 6, 3, 0, 0]], np.int32)
    batch = dict(ids=ids, segments=0 * ids, label=np.zeros(1, np.int32))
    loss = jax.jit(lambda step: vars(task.loss(variables, batch, KEY, step)))

    own = layers_of(task.model, {"params": variables["params"]}, ids[:, :4])
    taught = layers_of(teacher.model, teacher.variables, ids[:, :4])
    layer = variables["params"]["teacher"]["projection"]
    errors = [
        np.mean((own[0][n] @ layer["kernel"] + layer["bias"] - taught[0][2 * n]) ** 2)
        for n in range(3)
    ]
    attention = sum(np.mean((own[1][n] - taught[1][2 * n + 1]) ** 2) for n in range(2))
    expected = dict(embedding_loss=errors[0], state_loss=sum(errors[1:]), attention_loss=attention)
    for name, value in expected.items():
        assert_close(loss(0)["metrics"][name].total, value, 1e-4)
    assert_close(loss(5)["total"], sum(expected.values()), 1e-4)
    assert_close(loss(6)["total"], np.sum(taught[2] * np.log(taught[2] / own[2])), 1e-4)
    assert task.text.targets.classes == ("1", "0")


def test_a_new_student_starts_from_the_teachers_tables_along_their_main_directions(teacher, table):
    def first_arrays(**changes):
        fields = fields_for(teacher, table, width=8) | changes
        return create_task(vit_jax.load_config("bert:distil", **fields)).pretrained()

    names = [f"params/embedding/{x}/embedding" for x in ("tokens", "positions", "segments")]
    own, whole = (np.concatenate([*map(x.get, names)]) for x in (first_arrays(), teacher.arrays()))
    left, sizes, _ = np.linalg.svd(whole, full_matrices=False)
    assert own.shape[1] == 8 < whole.shape[1]
    assert_close(own @ own.T, left[:, :8] * sizes[:8] ** 2 @ left[:, :8].T, 1e-4)
    assert not first_arrays(teacher=dict(source=teacher, layers_share=0.0)).keys() & names
    start = random_bert(None)
    assert np.array_equal(first_arrays(init=start)[names[0]], start.arrays()[names[0]])


def test_an_unfit_teacher_is_refused_before_anything_is_written(teacher, table, tmp_path):
    for fields, message in (
        (fields_for(teacher, table, heads=4), "have 4 and 2 heads"),
        (fields_for(random_bert(None), table), "does not know the data's labels"),
    ):
        with pytest.raises(UserError, match=message):
            seq2seq.train("bert:distil", tmp_path / "run", **fields)
        assert not (tmp_path / "run/config.json").exists()


def check_student(config, fields, inputs, folder):
    """The contract holds, the layers were compared, and a resume does without the teacher."""
    fields["teacher"] = dict(source=folder / "teacher", layers_share=0.5)
    check_contract(config, fields, inputs, fields["dataset"], folder)
    logged = json.loads((folder / "run/metrics.jsonl").read_text().splitlines()[0])
    assert logged["train/attention_loss"] > 0 < logged["train/state_loss"]
    shutil.rmtree(folder / "teacher")
    assert (
        vit_jax.train(
            config, folder / "run", **fields, total_steps=3, warmup_steps=0, use_best=False
        )["step"]
        == 3
    )
    assert "teacher" not in vit_jax.load(folder / "run").description.extras


@pytest.mark.slow
def test_a_bert_student_keeps_the_contract(teacher, table, tmp_path):
    seq2seq.export(teacher, tmp_path / "teacher")
    fields = fields_for(None, table, remat=True) | dict(keep_checkpoints=2)
    check_student("bert:distil", fields, ["ant bee"], tmp_path)


@pytest.mark.slow
def test_a_translator_student_keeps_the_contract(tmp_path):
    data = write_split(write_split(tmp_path, "train", toy_pairs(60, 0)), "val", toy_pairs(4, 1))
    model = dict(width=16, heads=2, mlp_dim=16, encoder_depth=2, decoder_depth=1)
    fields, config = dict(dataset=data, vocab_size=80, batch=4), "translate:transformer_small"
    seq2seq.train(config, tmp_path / "teacher", **fields, model=model, total_steps=2)
    fields["model"] = model | dict(width=8, encoder_depth=1)
    planned = vit_jax.plan(
        config, "v3-8", **fields | dict(batch=8), teacher=dict(source=tmp_path / "teacher")
    )
    assert planned["devices"] == 8
    check_student(config, fields, ["dog"], tmp_path)


@pytest.mark.slow
def test_a_vit_student_keeps_the_contract(trained, colours, tmp_path):
    shutil.copytree(trained, tmp_path / "teacher")
    net = vit_jax.load(trained)
    model = {name: getattr(net.model, name) for name in ("heads", "patch_size")}
    model |= dict(name="vit", width=4 * net.model.heads, depth=1, mlp_dim=8)
    fields = dict(dataset=colours, model=model, resolution=net.preprocess.resolution, batch=4)
    config = vit_jax.tasks.classification.Classification.default_config()
    check_student(config, fields, [colours / "test/red/0.png"], tmp_path)
