"""Several tasks at once: what they share, and the model of each."""

import shutil

import jax
import numpy as np
import pytest
from bert_helpers import phrases, write_table
from box_helpers import tiny, write_coco
from contract import assert_same_variables
from helpers import write_class_folders

import vit_jax
from vit_jax import UserError
from vit_jax.core.trees import named_leaves
from vit_jax.training.task import create_task

DECODER = dict(decoder_width=16, decoder_depth=2, decoder_heads=2, decoder_mlp_dim=16, queries=3)


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    def model(head):
        name, options = tiny(head)
        return {"name": name, **options}

    root = tmp_path_factory.mktemp("tasks")
    rows = write_table(root / "rows.tsv", ("text", "label"), phrases(60, 0))
    bert = dict(name="bert_unit", width=8, depth=1, heads=2, mlp_dim=8, **DECODER)
    photos = write_class_folders(root / "photos", dict(red=5, blue=5))
    return dict(
        boxes=dict(
            dataset=write_coco(root / "boxes"),
            model=model("detr"),
            resolution=32,
            batch=2,
            small_head=False,
        ),
        images=dict(dataset=photos, model=model("unit"), resolution=16, batch=4),
        texts=dict(dataset=rows, model=bert, vocab_size=80, max_length=16, batch=6),
    )


def test_each_task_keeps_its_batch_and_shares_the_decoder(tasks):
    task = create_task(vit_jax.load_config("multitask:unit", tasks=tasks))
    params = jax.eval_shape(task.init, jax.random.key(0))["params"]
    assert {*params["shared"]} == {"decoder"}
    assert {*params["shared_image"]} == {"backbone", "projection", "encoder"}
    assert {"encoder", "query_table", "head"} <= {*params["texts"]}
    assert {k: jax.tree.leaves(x)[0].shape[:2] for k, x in task.batches()[0].items()} == dict(
        boxes=(2, 1), images=(2, 2), texts=(2, 3)
    )
    assert {*task.objectives()["texts"].params} == {"shared", "texts"}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"tasks.texts.model.decoder_mlp_dim": 8},
            r"is to be shared, but has the shape .* in texts",
        ),
        ({"base_lr": 0.1}, "Set it as tasks.boxes.base_lr"),
        ({"tasks.more.dataset": "x"}, "The task more needs a recipe"),
        ({"tasks.boxes.datset": "x"}, "datset"),
        ({"batch": 4}, "tasks.boxes.batch must be a multiple"),
        ({"lora.rank": 2}, "several tasks cannot use LoRA"),
    ],
)
def test_a_mistake_is_named(fields, message, tasks):
    with pytest.raises(UserError, match=message):
        create_task(vit_jax.load_config("multitask:unit", tasks=tasks, **fields))


@pytest.mark.slow
def test_a_run_resumes_exactly_and_holds_a_model_for_each_task(tasks, tmp_path):
    fields = dict(tasks=tasks, total_steps=2, checkpoint_every=1)
    fields |= {"tasks.images.frozen": "head"} | {f"tasks.{x}.warmup_steps": 0 for x in tasks}
    logged = vit_jax.train("multitask:unit", run := tmp_path / "run", **fields)
    shutil.copytree(run, again := tmp_path / "again")
    shutil.rmtree(again / "checkpoints/2")
    vit_jax.train("multitask:unit", again, **fields)
    assert_same_variables(run, again)
    before, after = (named_leaves(vit_jax.read_variables(run / "checkpoints" / x)) for x in "12")
    moved = {"/".join(k.split("/")[1:3]) for k in before if (before[k] != after[k]).any()}
    assert {"shared/decoder", "boxes/box", "texts/head"} <= moved and "images/head" not in moved

    with pytest.raises(UserError, match=r"Name one: .*#boxes, .*#images, .*#texts"):
        vit_jax.load(run)
    nets = {name: vit_jax.load(f"{run}#{name}") for name in tasks}
    decoders = [net.variables["params"]["decoder"] for net in nets.values()]
    jax.tree.map(lambda *x: np.testing.assert_array_equal(x[0], x[2]), *decoders)
    assert not any(net.fresh for net in nets.values())
    scores = vit_jax.evaluate(nets["texts"], tasks["texts"]["dataset"])
    assert scores["loss"] == pytest.approx(logged["eval/texts/loss"], rel=1e-4)
    vit_jax.export(nets["boxes"], tmp_path / "export")
    assert vit_jax.load(tmp_path / "export").labels == ["blue", "red"]
    assert vit_jax.plan("multitask:unit", "t4-1", **fields)["fits"]


@pytest.mark.slow
def test_a_plain_bert_as_init_still_gets_the_shared_decoder(tasks, tmp_path):
    own = tasks["texts"] | {"model": dict(name="bert_tiny", width=8, depth=1, heads=2, mlp_dim=8)}
    vit_jax.train("bert:classify", tmp_path, total_steps=1, **own)
    texts = dict(dataset=own["dataset"], init=tmp_path, model=DECODER, max_length=16, batch=6)
    task = create_task(vit_jax.load_config("multitask:unit", tasks=tasks | {"texts": texts}))
    assert {*task.objectives()["texts"].params} == {"shared", "texts"}
