"""The losses of segments, tracks, poses and events, against plain NumPy."""

import functools

import jax
import numpy as np
import numpy_scenes as plain
import pytest
from box_helpers import random_boxes, tiny

import vit_jax
from vit_jax.core.trees import named_leaves
from vit_jax.layers import search
from vit_jax.models.heads.captioners import events
from vit_jax.models.heads.detectors.base import Targets
from vit_jax.models.heads.detectors.detr.masks import MaskHead, Scene
from vit_jax.models.heads.detectors.max_deeplab.losses import Slots, image_losses
from vit_jax.models.heads.detectors.sets import Guesses
from vit_jax.models.heads.pose.metro import Metro
from vit_jax.models.heads.pose.queried import HandTransformer, HotNet

assert_close = functools.partial(np.testing.assert_allclose, rtol=2e-5, atol=1e-6)
WRITER = dict(
    caption_width=8, caption_depth=1, caption_heads=2, caption_mlp_dim=8, caption_vocabulary=11
)


def drawn(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def created(head, classes=0, **more):
    name, options = tiny(head, **more)
    return vit_jax.create_model(name, classes, dtype="float32", **options)


def test_max_deeplab():
    rng = np.random.default_rng(0)
    slots = Slots(*(2 * drawn(rng, *x) for x in ((6, 4), (90, 6), (90, 3), (90, 5))))
    ids, labels = rng.choice([-1, 0, 1, 3], 90), np.array([2, 0, 1, 2, -1])  # Segment 2 is hidden.
    found = jax.jit(image_losses)(slots, ids[:, None] == np.arange(5), labels)
    assert found == pytest.approx(plain.max_deeplab(*slots, ids, labels), rel=2e-5)


@pytest.mark.slow
def test_a_new_mask_head_tells_its_queries_apart():
    rng, head = np.random.default_rng(0), MaskHead(4)
    finer = [drawn(rng, 1, 12, 12, 4)] * 3
    maps = drawn(rng, 2, 1, 12, 12, 32)
    inputs = Scene(drawn(rng, 1, 2, 32), *maps, np.ones((1, 144), bool), finer), np.int32([[0, 1]])
    masks = jax.jit(lambda *x: head.apply(head.init(jax.random.key(0), *x), *x))(*inputs)[0]
    assert (masks[0] - masks[1]).std() > 0.05 * masks.std()


def test_vistr_matches_whole_tracks():
    rng, model, sizes = (
        np.random.default_rng(0),
        created("vistr", 2, clip_frames=3),
        np.int32([[40, 60]] * 2),
    )
    labels = np.int32([[[0, 1, -1], [0, -1, -1], [0, 1, -1]], [[-1, 1, 1], [0, 1, 1], [0, 1, -1]]])
    logits, boxes = drawn(rng, 2, 3, 6, 3), random_boxes(rng, 2, 3, 6, size=(1, 1), least=0.1)
    wanted = random_boxes(rng, 2, 3, 3, size=(1, 1), least=0.1)

    def ours(model):
        targets = model.with_usual(
            (40, 60), sizes, Targets(wanted * np.float32([60, 40] * 2), labels)
        )
        guesses = Guesses(*(jax.numpy.array(x.reshape(6, 1, 6, -1)) for x in (logits, boxes)))
        return model.box_losses(guesses, sizes, targets)

    tracks, _, losses = jax.jit(lambda: model.apply({}, method=ours))()
    objects = (labels >= 0).sum() / 2
    for n in range(2):
        rows, sums = plain.vistr(logits[n], boxes[n], labels[n], wanted[n])
        assert {g: q for q, g in enumerate(tracks[3 * n, 0].tolist()) if g >= 0} == rows
        found = [losses[f"{x}_loss"].reshape(2, 3)[n].mean() for x in ("class", "l1", "overlap")]
        assert_close(found, sums / [0.1 * 18 + 0.9 * objects, objects, objects])


def test_metro():
    rng, chosen = np.random.default_rng(0), np.array([4, 0])
    shapes = dict(joints=(5, 3), pixels=(5, 2), vertices=(7, 3))
    wanted = {name: drawn(rng, 2, *shape) for name, shape in shapes.items()}
    wanted["joints"] -= wanted["joints"][:, :1]
    shapes |= dict(mesh_joints=(5, 3), mesh_pixels=(5, 2), coarse=(2, 3))
    found = {name: drawn(rng, 2, *shape) for name, shape in shapes.items()}
    losses = Metro.criterion(found, wanted, dict(unit=0.3, chosen=np.float32(chosen)))
    first = (jax.tree.map(lambda x: x[1], each) for each in (found, wanted))
    assert {k: x[1] for k, x in losses.items()} == pytest.approx(
        plain.metro(*first, chosen, 0.3), rel=1e-5
    )


def test_hot_net_and_hand_transformer():
    rng, unit = np.random.default_rng(0), {"unit": 9.0}
    found, wanted = ({x: drawn(rng, 1, 4, 3) for x in ("joints", "corners")} for _ in range(2))
    losses = HotNet.criterion(found, wanted, unit)
    for name in found:
        assert_close(
            losses[f"{name[:-1]}_loss"],
            plain.smooth_l1((found[name] - wanted[name]).ravel() / 9, 0.05),
        )
    votes, weights = drawn(rng, 1, 4, 6, 3), rng.random((1, 4, 6))
    each = (
        weights[0, j, p] * plain.smooth_l1((votes[0, j, p] - wanted["joints"][0, j]) / 9, 0.05)
        for j, p in np.ndindex(4, 6)
    )
    found = HandTransformer.criterion(found | dict(votes=votes, weights=weights), wanted, unit)
    assert_close(found["vote_loss"], sum(each) / 4)
    assert_close(found["joint_loss"], losses["joint_loss"])


def test_hand_transformer_ignores_the_order_of_points_and_their_filling():
    model = HandTransformer(joints=3, width=8, encoder_depth=1, decoder_depth=1, mlp_dim=8)
    points = drawn(np.random.default_rng(0), 1, 7, 3)
    filled = np.pad(points[:, ::-1], [(0, 0), (0, 3), (0, 0)], constant_values=np.nan)

    def both():
        variables = model.init(jax.random.key(0), points)
        return [model.apply(variables, x)["joints"] for x in (points, filled)]

    np.testing.assert_allclose(*jax.jit(both)(), atol=1e-5)


def test_the_proposals_of_events():
    rng, anchors = (
        np.random.default_rng(0),
        created("masked_transformer", video_frames=20).anchors(),
    )
    logits, steps = drawn(rng, len(anchors)), drawn(rng, len(anchors), 2)
    spans = np.float32([[1.2, 8.1], [0, 0], [7.5, 19.4], [3.3, 3.9]])
    found = jax.jit(events.proposal_losses)(anchors, events.Proposals(logits, steps), spans)
    assert_close([*found.values()], plain.proposals(anchors, logits, steps, spans[[0, 2, 3]]))


@pytest.mark.slow
def test_the_loss_of_the_captions_reaches_the_proposals():
    model = created("masked_transformer", video_frames=5, event_depth=1, events=2, **WRITER)
    frames, ids = drawn(np.random.default_rng(0), 1, 5, 16, 16, 3), np.int32([[[2, 5, 6]]])
    variables = jax.jit(model.init)(jax.random.key(0), frames)

    def loss(params):
        inputs = frames, np.float32([[[1, 4]]]), ids
        return jax.nn.log_softmax(
            model.apply(variables | {"params": params}, *inputs, method="learn")[2]
        )[..., 4].sum()

    grads = named_leaves(jax.jit(jax.grad(loss))(variables["params"]))
    assert (np.abs(grads["proposer/out_3/bias"]) > 0).all()  # The score, the centre and the length.


@pytest.mark.slow
def test_a_captioners_search_scores_what_its_forward_pass_does():
    model, images = created("captioner", **WRITER), drawn(np.random.default_rng(0), 2, 16, 24, 3)
    variables = jax.jit(model.init)(jax.random.key(0), images)
    how = dict(length=5, beam=3, alpha=0.0)
    found = jax.jit(lambda: search.decode(model, variables, images, jax.numpy.full(2, 5), **how))()
    before = np.pad(found.ids[:, None, :-1], [(0, 0), (0, 0), (1, 0)], constant_values=2)
    log_p = jax.nn.log_softmax(jax.jit(model.apply)(variables, images, before))[:, 0]
    each = np.take_along_axis(log_p, found.ids[..., None], -1)[..., 0]
    np.testing.assert_allclose(found.scores, each.sum(1, where=found.ids > 0), atol=1e-4)
