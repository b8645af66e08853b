import shutil

import jax
import numpy as np
import pytest
from helpers import (
    SMALL,
    assert_close,
    assert_trees_close,
    metrics,
    random_variables,
    train_family,
    train_tiny,
    write_class_folders,
)
from scipy.special import expit, log_softmax, rel_entr, softmax
from step_helpers import classifier

import vit_jax
from vit_jax.data.image.preprocessing import Preprocessing
from vit_jax.data.sources.layouts import open_dataset
from vit_jax.tasks.classification import distillation
from vit_jax.tasks.classification.task import Classification
from vit_jax.tasks.common.classes import Classes
from vit_jax.weights.description import Description

DISTILLED = {"model.pool": "distilled", "model.distillation_token": True}
STUDENT, TEACHER = np.float32(np.random.default_rng(0).normal(0, 2, (2, 5, 4)))


def losses(kind, multi_label=False):
    fields = dict(teacher=dict(kind=kind), loss="sigmoid" if multi_label else "softmax")
    config = vit_jax.load_config(Classification.default_config(), **fields)
    return distillation.losses(STUDENT, TEACHER, config, multi_label=multi_label)


def test_the_losses_are_the_papers_equations():
    assert_close(losses("hard"), -log_softmax(STUDENT, 1)[range(5), TEACHER.argmax(1)])
    assert_close(
        losses("soft"), 9 * rel_entr(softmax(TEACHER / 3, 1), softmax(STUDENT / 3, 1)).sum(1)
    )


def test_with_several_labels_each_class_is_taught_by_itself():
    assert_close(losses("hard", True), -np.log(expit(STUDENT * np.sign(TEACHER))).sum(1))
    p, q = expit(TEACHER / 3), expit(STUDENT / 3)
    assert_close(losses("soft", True), 9 * (rel_entr(p, q) + rel_entr(1 - p, 1 - q)).sum(1))


@pytest.mark.slow
@pytest.mark.parametrize(("alpha", "learns"), [(0.0, "labels"), (1.0, "teacher")])
def test_each_head_learns_from_its_own_side_and_the_teacher_from_none(trained, alpha, learns):
    model = SMALL | dict(pool="distilled", distillation_token=True, depth=1)
    task = classifier(model, teacher=dict(source=trained, alpha=alpha)).stepper.task
    variables = jax.jit(task.init)(jax.random.key(0))
    batch = {"input": np.full((2, 8, 8, 3), 99, np.uint8), "label": np.int32([1, 2])}
    grads = jax.jit(jax.grad(lambda v: task.loss(v, batch, jax.random.key(0)).total))(variables)
    head = grads["params"]["head"]
    moved = {"labels": head["bias"].any(), "teacher": head["distillation"]["bias"].any()}
    assert [side for side in moved if moved[side]] == [learns]
    assert not any(x.any() for x in jax.tree.leaves(grads["teacher"]))
    logged = jax.eval_shape(lambda v: task.loss(v, batch, jax.random.key(0)).metrics, variables)
    assert {"label_loss", "teacher_loss"} <= logged.keys()


@pytest.mark.parametrize(("given", "own"), [(1, 3), (3, 1), (3, 3)])
def test_the_teacher_sees_the_image_as_its_own_preprocessing_gives_it(given, own):
    view = Preprocessing((8, 12), own, mean=0.3, std=0.2)
    options = SMALL | {"depth": 1}
    teacher = distillation.Teacher(Description("vit", options, 3, None, view), "float32", (2, 0))
    model = vit_jax.create_model("vit", 3, dtype="float32", **options)
    variables = random_variables(model, np.zeros((1, *view.shape)))
    pixels = np.random.default_rng(0).integers(256, size=(16, 18, given), dtype=np.uint8)
    expected = jax.jit(model.apply)(variables, view(pixels)[None])[:, [2, 0]]
    assert_close(jax.jit(teacher.logits)(variables, pixels[None]), expected, 0.01)


def test_classes_are_matched_by_name_whatever_the_order(colours):
    teacher = Description("vit", {}, 4, ("red", "pink", "Blue", "green"), Preprocessing())
    data = open_dataset(colours)
    shuffled = Classes(3, ("green", "red", "blue"), np.array([2, 0, 1]), kept=True)
    assert distillation._columns(teacher, data, shuffled).tolist() == [3, 0, 2]
    wider = Classes(4, ("pink", "green", "red", "blue"), np.array([3, 1, 2]), kept=True)
    assert distillation._columns(teacher, data, wider).tolist() == [1, 3, 0, 2]


@pytest.mark.long
def test_a_student_learns_from_the_teacher_alone_and_resumes_without_it(tmp_path, colours, trained):
    teacher, run = shutil.copytree(trained, tmp_path / "teacher"), tmp_path / "student"
    fields = {"teacher.source": teacher, "teacher.alpha": 1.0, "ema_decay": 0.5, **DISTILLED}
    assert train_tiny(run, colours, **fields)["eval/accuracy"] == 1
    assert metrics(run, "train/teacher_loss") == metrics(run, "train/loss")
    whole = vit_jax.read_variables(run)
    assert_trees_close(whole["teacher"], vit_jax.read_variables(trained), 0)

    shutil.rmtree(teacher)
    shutil.rmtree(run / "checkpoints/12")
    result = train_tiny(run, colours, **fields)
    assert_trees_close(vit_jax.read_variables(run), whole, 0)
    net = vit_jax.load(run)
    assert list(net.variables) == ["params"]
    assert vit_jax.evaluate(net, colours)["loss"] == pytest.approx(result["eval/loss"], abs=1e-5)


@pytest.mark.slow
def test_a_batchnorm_teacher_stays_as_it_is_under_sam_fsdp_and_mixing(tmp_path, colours, caplog):
    train_family("resnet", teacher := tmp_path / "teacher", colours, ema_decay=0.5)
    fields = {"teacher.source": teacher, "teacher.kind": "soft", "teacher.resolution": 12}
    fields |= {"sam.rho": 0.05, "sam.group_size": 4, "mesh.fsdp": 2, "augment.mixup": 0.2}
    assert train_tiny(tmp_path / "student", colours, **fields)["eval/accuracy"] == 1
    held = vit_jax.read_variables(tmp_path / "student")["teacher"]
    assert_trees_close(held, vit_jax.read_variables(teacher), 0)
    assert "one group" not in caplog.text


def test_a_teacher_of_other_classes_is_refused_before_anything_is_written(tmp_path, trained):
    data = write_class_folders(tmp_path / "data", {"red": 3, "violet": 3})
    with pytest.raises(vit_jax.UserError, match=r"teacher .* fine-tune it.*violet"):
        train_tiny(tmp_path / "run", data, **{"teacher.source": trained})
    assert not (tmp_path / "run").exists()
