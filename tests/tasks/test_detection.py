"""Detection as a task: its scores, its files, its choices, and its step on any mesh."""

import csv
import json
import re

import jax
import numpy as np
import pytest
from box_helpers import as_coco, save, save_images, scenes, tiny, write_coco
from helpers import assert_trees_close
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import vit_jax
from vit_jax import UserError
from vit_jax.core.trees import named_leaves
from vit_jax.data.boxes.objects import Objects
from vit_jax.runtime import hardware
from vit_jax.tasks.detection import scoring
from vit_jax.training.fitting import fit
from vit_jax.training.metrics import average
from vit_jax.training.task import create_task

HEADS = ("detr", "deformable_detr", "atss", "reppoints", "sparse_rcnn", "cascade_rcnn")


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    return write_coco(tmp_path_factory.mktemp("shapes"), train=24, val=4)


def fields_for(head, data, model=None, **more):
    name, options = tiny(head, **model or {})
    fields = dict(dataset=data, model={"name": name, **options}, small_head=False, dtype="float32")
    return fields | dict(resolution=(64, 96), batch=4, total_steps=2, accum_steps=1) | more


def task_for(head, data, recipe="detect", **more):
    return create_task(vit_jax.load_config(recipe, **fields_for(head, data, **more)))


def test_a_perfect_answer_scores_one_however_many_objects_there_are():
    starts = np.indices((12, 12)).reshape(2, -1).T * 10.0
    boxes, labels = np.concatenate([starts, starts + 8], -1), np.zeros(144, int)
    truth = {7: Objects((120, 120), boxes, labels, labels > 0, labels + 64)}
    found = {7: dict(boxes=boxes, labels=labels, scores=np.linspace(1, 0.5, 144))}
    assert scoring.compare(truth, found, "bbox").eval["precision"][
        ..., 0, -1
    ].min() == pytest.approx(1)
    nothing = {7: {name: x[:0] for name, x in found[7].items()}}
    assert scoring.compare(truth, nothing, "bbox").eval["precision"].max() == 0
    bare = {7: Objects((120, 120), boxes[:0], labels[:0], labels[:0] > 0, labels[:0])}
    assert np.isnan(scoring.precisions(scoring.compare(bare, found, "bbox"))["ap"])


def test_the_room_for_objects_grows_with_the_data_or_is_refused(tmp_path):
    found = scenes(6)
    found["s0_0"][1].extend(("red", [n % 20, n // 20, 30, 30]) for n in range(118))
    save_images(tmp_path, found)
    save(tmp_path / "boxes.json", as_coco(found))
    fields = fields_for("detr", tmp_path, eval_split="all")
    with pytest.raises(UserError, match=r"120 objects, and model\.detections leaves room for 5"):
        create_task(vit_jax.load_config("detect", **fields | dict(train_split="all")))
    del fields["model"]["queries"], fields["model"]["detections"]
    task = create_task(vit_jax.load_config("detect", **fields | dict(train_split="all")))
    assert task.model.queries == task.model.detections == 150
    assert task.batches()[0]["boxes"].shape == (4, 120, 4)


def test_masks_are_learned_where_model_and_data_have_them(shapes, tmp_path):
    assert task_for("cascade_rcnn", shapes).batches()[0]["masks"].shape == (4, 2, 56, 56)
    assert "masks" not in task_for("detr", shapes).batches()[0]
    with pytest.raises(UserError, match="atss_resnet gives no masks"):
        task_for("atss", shapes, "detect:instances")
    save_images(tmp_path, found := scenes(6))
    del (content := as_coco(found))["annotations"][0]["segmentation"]
    save(tmp_path / "boxes.json", content)
    with pytest.raises(UserError, match=r"have no mask, as in .*s0_0"):
        task_for("cascade_rcnn", tmp_path, "detect:instances", train_split="all", eval_split="all")


def test_wide_and_tall_images_take_turns(tmp_path):
    save_images(tmp_path, found := scenes(6) | scenes(6, 1, size=(90, 60)))
    save(tmp_path / "boxes.json", as_coco(found))
    batches = task_for("atss", tmp_path).batches()
    assert {batches[n]["input"].shape[1:3] for n in range(4)} == {(64, 96), (96, 64)}


@pytest.mark.slow
@pytest.mark.parametrize("head", HEADS)
def test_a_step_does_not_change_with_the_mesh_or_with_accumulation(head, shapes):
    def step(**fields):
        plain = dict(optimizer="sgd", base_lr=1e-2, warmup_steps=0, freeze_batch_norm=True)
        stepper = fit(task := task_for(head, shapes, **plain | fields)).stepper
        with jax.set_mesh(stepper.mesh):
            batch = task.batches()[0]
            batch["labels"][1] = -1  # So that the parts have unequal numbers of objects.
            state, means = stepper.step(stepper.create_state({}), batch)
            return jax.device_get(state.model_variables()), average([means])

    # The first has one image on each of two devices at a time, and the second all on both.
    (first, its_means), (second, means) = step(accum_steps=2), step(mesh=dict(model=2))
    assert its_means == pytest.approx(means, rel=1e-3) and means["grad_norm"] > 0
    assert_trees_close(first, second, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("head", HEADS)
def test_a_step_lowers_for_accelerators_without_calling_the_host(head, shapes, monkeypatch):
    for platform, lowering in (("tpu", "tpu"), ("gpu", "cuda")):
        monkeypatch.setattr(hardware, "platform", lambda platform=platform: platform)
        fitted = fit(task_for(head, shapes, dtype="bfloat16"))
        with jax.set_mesh(fitted.stepper.mesh):
            traced = fitted.stepper.step.trace(fitted.stepper.abstract_state, fitted.batch)
        text = traced.lower(lowering_platforms=(lowering,)).as_text()
        assert "xbf16>" in text and not re.search("callback|infeed|outfeed", text)


@pytest.mark.slow
def test_a_detector_learns_and_all_its_outputs_agree(shapes, tmp_path):
    sizes = dict(width=8, detector_width=32, proposals=16, samples=16, tower_depth=0)
    fields = fields_for("cascade_rcnn", shapes, sizes, total_steps=150, base_lr=4e-3)
    trained = vit_jax.train("detect:instances", run := tmp_path / "run", **fields)
    assert min(trained["eval/ap50"], trained["eval/mask_ap50"]) > 0.7

    # Three times as large, with a crowd and a wrong label.
    net, large = vit_jax.load(run), {}
    for pixels, objects in scenes(4, seed=5).values():
        boxes = [(label, [3 * x for x in box]) for label, box in objects]
        large[str(len(large))] = pixels.repeat(3, 0).repeat(3, 1), boxes
    save_images(folder := tmp_path / "large", large)
    notes = (content := as_coco(large))["annotations"]
    notes[0]["iscrowd"], notes[1]["category_id"] = 1, 20 - notes[1]["category_id"]
    for each in notes:
        each.update(id=each["id"] + 1, area=each["bbox"][2] * each["bbox"][3])
    file = save(folder / "boxes.json", content | {"info": {}})
    scores = vit_jax.evaluate(net, folder, report=tmp_path / "report", threshold=0.4)
    assert scores["count"] == 4
    results = net.predict(folder, out=tmp_path / "out", threshold=0.0)
    assert Image.open(results[0]["picture"]).size == (192, 144)
    for kind, name in (("bbox", "ap"), ("segm", "mask_ap")):
        truth = COCO(file)
        reference = COCOeval(truth, truth.loadRes(str(tmp_path / "out/coco_results.json")), kind)
        reference.evaluate(), reference.accumulate(), reference.summarize()
        assert scores[name] == pytest.approx(reference.stats[0], abs=1e-6) and scores[name] > 0.2
    with open(tmp_path / "report/predictions.csv", encoding="utf-8-sig") as table:
        mistakes = {x["outcome"] for x in csv.DictReader(table) if x["file"].endswith("0.png")}
    assert mistakes == {"missed", "false alarm"}  # For the object whose class was swapped.
    with pytest.raises(UserError, match="Nothing is overwritten"):
        net.predict(folder, out=tmp_path / "out")

    vit_jax.export(net, tmp_path / "program", "stablehlo")
    program = jax.export.deserialize((tmp_path / "program/model.stablehlo").read_bytes())
    assert json.loads((tmp_path / "program/model.json").read_text())["canvas"] == [64, 96]
    images = net.preprocess(folder / "0.png")[None]
    assert_trees_close(program.call(images, np.int32([[64, 96]])), net(images), 1e-3)


@pytest.mark.slow
def test_detr_starts_from_up_detr_and_keeps_what_no_class_decides(shapes, tmp_path):
    fields = fields_for("updetr", shapes / "train2017", warmup_steps=0)
    vit_jax.train("detect:updetr", tmp_path / "first", **fields)
    before = named_leaves(vit_jax.read_variables(tmp_path / "first"))
    fields = dict(init=tmp_path / "first", dataset=shapes, model=dict(queries=8))
    task = create_task(vit_jax.load_config("detect", **fields))
    taken, every = task.pretrained(), named_leaves(task.abstract_variables)
    assert task.description.model == "detr_resnet"
    assert every.keys() - taken.keys() == {"params/classifier/kernel", "params/classifier/bias"}
    assert all(np.array_equal(x[: len(before[name])], before[name]) for name, x in taken.items())
