"""The detectors: their losses against plain NumPy, their sizes, and their backbones."""

import functools

import jax
import numpy as np
import numpy_detectors as plain
import pytest
from box_helpers import TINY_HEAD, random_boxes, tiny

import vit_jax
from vit_jax.layers.boxes.grid import Grid
from vit_jax.models.common import registry, shapes
from vit_jax.models.common.backbone import Backbone
from vit_jax.models.heads.detectors import atss
from vit_jax.models.heads.detectors.base import Targets
from vit_jax.models.heads.detectors.cascade import model as cascade
from vit_jax.models.heads.detectors.cascade.proposals import proposal_loss
from vit_jax.models.heads.detectors.reppoints import model as reppoints
from vit_jax.models.heads.detectors.sets import Guesses

HEADS = ("detr", "deformable_detr", "atss", "reppoints", "sparse_rcnn", "cascade_rcnn")
CANVAS, SIZES, COUNTS = (96, 128), np.int32([(96, 128), (70, 90), (96, 100)]), (4, 2, 0)
assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6)


def created(head, **more):
    name, options = tiny(head, **more)
    return vit_jax.create_model(name, 3, dtype="float32", **options)


def drawn(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def some_targets(rng, model):
    """And for each image its real boxes and labels."""
    boxes = np.stack([random_boxes(rng, 4, size=tuple(size), least=14) for size in SIZES])
    labels = np.where(np.arange(4) < np.array(COUNTS)[:, None], rng.integers(3, size=(3, 4)), -1)
    targets = Targets(boxes * (labels >= 0)[..., None], labels)
    each = [(np.float64(boxes[n, :count]), labels[n, :count]) for n, count in enumerate(COUNTS)]
    return jax.jit(functools.partial(model.with_usual, CANVAS))(SIZES, targets), each


def criterion(model, make, arrays, targets):
    return jax.jit(lambda *x: model.apply({}, make(*x), SIZES, targets, method="criterion"))(
        *arrays
    )


def boxes_near(rng, grid):
    return np.tile(grid.points, 2) + [-1, -1, 1, 1] * rng.uniform(8, 30, (3, len(grid.points), 4))


def test_the_losses_of_atss():
    rng, model = np.random.default_rng(0), created("atss")
    (targets, each), grid = some_targets(rng, model), Grid.over(CANVAS, model.strides)
    arrays = (
        drawn(rng, 3, cells := len(grid.points), 3),
        boxes_near(rng, grid),
        drawn(rng, 3, cells),
    )
    found = criterion(model, functools.partial(atss.Cells, grid), arrays, targets)
    grids = (plain.cells(CANVAS, model.strides, size) for size in SIZES)
    sums = np.array(
        [plain.atss(*(x[n] for x in arrays), grid, *each[n]) for n, grid in enumerate(grids)]
    )
    positives, centredness = sums[:, 3:].mean(0)
    assert positives > 3
    assert_close(found["class_loss"], sums[:, 0] / positives)
    assert_close(found["overlap_loss"], sums[:, 1] / centredness)
    assert_close(found["centre_loss"], sums[:, 2] / positives)


def test_the_losses_of_reppoints():
    rng, model = np.random.default_rng(1), created("reppoints")
    (targets, each), grid = some_targets(rng, model), Grid.over(CANVAS, model.strides)
    logits, foreground = drawn(rng, 2, 3, cells := len(grid.points), 3)
    arrays = (
        logits,
        boxes_near(rng, grid),
        boxes_near(rng, grid),
        drawn(rng, 3, cells, 2, 3),
        foreground,
    )
    found = criterion(model, functools.partial(reppoints.Cells, grid), arrays, targets)
    for n, size in enumerate(SIZES):
        own = [np.float64(x[n]) for x in arrays]
        expected = plain.reppoints(*own, plain.cells(CANVAS, model.strides, size), *each[n], 2)
        assert found.keys() == expected.keys() and (n or min(expected.values()) > 0)
        assert_close([found[name][n] for name in expected], [*expected.values()])


def test_reppoints_moves_a_corner_to_the_likeliest_cell_around_it():
    grid = Grid.over((64, 64), (8, 16, 32, 64))
    corners = np.zeros((len(grid.points), 2, 3), np.float32)
    corners[2 * 8 + 1, 0], corners[6 * 8 + 5, 1] = (5, 0.25, -0.25), (5, 0, 0.5)  # Of level 0.
    boxes = np.tile(np.float32([15, 18, 41, 50]), (len(corners), 1))
    found = reppoints.snapped(grid, boxes, jax.numpy.array(corners))
    assert_close(found[0], boxes[0])
    assert_close(found[grid.starts[2]], [14, 18, 44, 56])


def test_the_losses_of_sparse_rcnn():
    rng, model = np.random.default_rng(2), created("sparse_rcnn")
    targets, each = some_targets(rng, model)
    logits, boxes = drawn(rng, 3, 2, 6, 3), random_boxes(rng, 3, 2, 6, size=(1, 1), least=0.1)
    found = criterion(model, Guesses, (logits, boxes), targets)
    for n, (objects, labels) in enumerate(each):
        objects = objects / np.tile(SIZES[n, ::-1], 2)
        stages = [plain.sparse(logits[n, k], boxes[n, k], objects, labels) for k in range(2)]
        assert_close(
            [found[f"{x}_loss"][n] for x in ("class", "l1", "overlap")], np.sum(stages, 0) / 2
        )


def test_the_losses_of_cascade_rcnn():
    rng, key, size = np.random.default_rng(3), jax.random.key(0), np.int32([60, 50])
    objects, labels = random_boxes(rng, 3, size=(60, 50), least=30), np.int32([2, 0, -1])
    own, grid = (
        jax.tree.map(jax.numpy.array, Targets(objects, labels)),
        Grid.over((64, 64), (8, 16)),
    )
    objects = np.float64(objects[:2])
    guesses = drawn(rng, 3 * len(grid.points), 5)
    found = jax.jit(functools.partial(proposal_loss, grid))(guesses, size, own, key)
    assert_close(found, plain.proposals(guesses, plain.cells((64, 64), (8, 16), size), objects))

    given, logits = random_boxes(rng, 20, size=(60, 50), least=20), drawn(rng, 20, 4)
    boxes, owners, going_on = cascade.choose_samples(given, np.arange(20) < 15, own, key, 0.6, 20)
    counted = owners > -2
    assert owners[counted].tolist() == plain.by_overlap(
        np.array(boxes[counted]), objects, 0.6, 0.6, False
    )
    assert {*map(tuple, boxes[going_on].tolist())} <= {*map(tuple, given[:15].tolist())}
    expected = plain.cascade_stage(logits, np.float64(boxes), owners.tolist(), objects, labels)
    found = cascade.stage_losses(logits, boxes, owners, own)
    assert_close([found[name] for name in expected], [*expected.values()])

    # Each object fills the left half of its box, which is the crop.
    own = own._replace(masks=jax.numpy.tile(np.arange(8) < 4, (3, 8, 1)))
    logits, owners = drawn(rng, 3, 4, 4), jax.numpy.array([1, 0, -1])
    expected = np.mean([plain.entropy(x, at[2] < 2) for at, x in np.ndenumerate(logits[:2])])
    assert_close(cascade.mask_loss(logits, own.boxes[owners], owners, own), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "millions"),
    [
        ("deformable_detr", dict(refine=False, two_stage=False), 40),
        ("atss", {}, 32),
        ("atss_swin_t", {}, 36),
        ("sparse_rcnn", {}, 106),
        ("sparse_rcnn_swin_t", {}, 110),
        ("cascade_rcnn", dict(masks=True), 82),
        ("cascade_rcnn_swin_t", dict(masks=True), 86),
    ],
)
def test_the_size_is_the_published_one(name, options, millions):
    assert round(shapes.measure(vit_jax.create_model(name, 80, **options)).params / 1e6) == millions


def backbones():
    specs = {spec.kind: spec for spec in reversed(registry.listed_specs())}.values()
    dense = (x for x in specs if x.kind.takes == Backbone.takes and not x.kind.exact_input)
    return sorted(x.name for x in dense if x.kind.__module__.startswith("vit_jax."))


@pytest.mark.slow
@pytest.mark.parametrize("backbone", backbones())
def test_any_backbone_fits_any_detector(backbone):
    if backbone in ("ipt", "ttsr", "vqgan"):  # They read images, but make no feature maps.
        with pytest.raises(vit_jax.UserError, match="is no Backbone"):
            vit_jax.create_model(f"detr_{backbone}", 3)
        return
    for head in HEADS:
        known = registry.find_model(head).own_options
        options = {name: x for name, x in TINY_HEAD.items() if name in known}
        model = vit_jax.create_model(f"{head}_{backbone}", 3, **options)
        run = functools.partial(model.init_with_output, jax.random.key(0))
        found, _ = jax.eval_shape(run, np.zeros((2, 96, 160, 3), np.float32))
        assert found["boxes"].shape == (2, 5, 4)
