"""The DETRs against transformers, and the detectors' shared parts against torchvision."""

import functools

import jax
import numpy as np
import pytest
from box_helpers import random_boxes
from PIL import Image
from torch_helpers import load, scramble, torch, transformers

import vit_jax
from vit_jax.layers.boxes import geometry, sampling
from vit_jax.layers.boxes.grid import Grid
from vit_jax.layers.boxes.suppression import suppress
from vit_jax.models.heads.detectors.base import Targets
from vit_jax.models.heads.detectors.detr.masks import on_canvas

ops = pytest.importorskip("torchvision.ops", reason="needs the parity extra")
SIZES, COUNTS = np.int32([(96, 160), (70, 100), (96, 130)]), (4, 2, 0)
assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5)


def peer(kind, stages, use="ObjectDetection", heads=2, **settings):
    backbone = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[4, 8, 8, 16], depths=[1] * 4, out_indices=stages
    )
    settings = (
        dict(d_model=64, num_queries=7, num_labels=3, auxiliary_loss=kind != "Detr") | settings
    )
    for half, depth in (("encoder", 1), ("decoder", 2)):
        settings |= {
            f"{half}_layers": depth,
            f"{half}_ffn_dim": 24,
            f"{half}_attention_heads": heads,
        }
    config = getattr(transformers, f"{kind}Config")(backbone_config=backbone, **settings)
    return scramble(getattr(transformers, f"{kind}For{use}")(config), gain=0.8)


def add_auxiliary(model, output, wanted):
    """Its own option feeds each block's normed output to the next, which is another model."""
    tokens = model.model.decoder.layernorm(torch.stack(output.decoder_hidden_states[1:]))
    logits, boxes = model.class_labels_classifier(tokens), model.bbox_predictor(tokens).sigmoid()
    model.config.auxiliary_loss = True
    _, output.loss_dict, output.auxiliary_outputs = model.loss_function(
        output.logits, wanted, "cpu", output.pred_boxes, model.config, logits, boxes
    )


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Detr", {}),
        pytest.param("DeformableDetr", {}, marks=pytest.mark.slow),
        pytest.param("DeformableDetr", dict(with_box_refine=True), marks=pytest.mark.slow),
        ("DeformableDetr", dict(with_box_refine=True, two_stage=True, two_stage_num_proposals=7)),
    ],
)
def test_outputs_matching_and_losses(kind, settings, tmp_path):
    is_plain = kind == "Detr"
    theirs = peer(kind, [4] if is_plain else [2, 3, 4], class_cost=2 - is_plain, **settings)
    theirs.save_pretrained(tmp_path)
    net, rng = vit_jax.load(tmp_path), np.random.default_rng(0)
    rows, columns = np.indices((96, 160))
    is_real = (rows < SIZES[:, :1, None]) & (columns < SIZES[:, 1:, None])
    images = rng.standard_normal((3, 96, 160, 3), np.float32) * is_real[..., None]
    boxes = random_boxes(rng, 3, 4, size=(1, 1), least=0.1)
    labels = np.where(np.arange(4) < np.array(COUNTS)[:, None], rng.integers(3, size=(3, 4)), -1)
    centred = np.array(geometry.to_centres(boxes))
    wanted = [
        dict(boxes=torch.tensor(centred[n, :count]), class_labels=torch.tensor(labels[n, :count]))
        for n, count in enumerate(COUNTS)
    ]
    with torch.no_grad():
        inputs = torch.tensor(images).permute(0, 3, 1, 2), torch.tensor(is_real).long()
        output = theirs(*inputs, labels=wanted, output_hidden_states=True)
        if is_plain:
            add_auxiliary(theirs, output, wanted)

    def ours(model):
        targets = Targets(boxes * geometry.extent(SIZES)[:, None], labels)
        targets, guesses = model.with_usual((96, 160), SIZES, targets), model.outputs(images, SIZES)
        return (
            guesses,
            model.match(guesses, SIZES, targets),
            model.criterion(guesses, SIZES, targets),
        )

    guesses, owners, losses = jax.jit(lambda x: net.model.apply(x, method=ours))(net.variables)
    layers = [*output.auxiliary_outputs, output]
    for n, layer in enumerate(layers):
        np.testing.assert_allclose(guesses.logits[:, n], layer["logits"], atol=2e-5)
        np.testing.assert_allclose(
            geometry.to_centres(guesses.boxes[:, n]), layer["pred_boxes"], atol=2e-5
        )
    from transformers.loss import loss_deformable_detr as matchers

    matcher = matchers.HungarianMatcher if is_plain else matchers.DeformableDetrHungarianMatcher
    for n, (queries, objects) in enumerate(matcher(2 - is_plain, 5, 2)(output, wanted)):
        assert {q: g for q, g in enumerate(owners[n, -1].tolist()) if g >= 0} == dict(
            zip(queries.tolist(), objects.tolist(), strict=True)
        )
    for name, part, weight in (
        ("class", "ce", 2 - is_plain),
        ("l1", "bbox", 5),
        ("overlap", "giou", 2),
    ):
        expected = weight * (output.loss_dict[f"loss_{part}"] + output.loss_dict[f"loss_{part}_0"])
        np.testing.assert_allclose(losses[f"{name}_loss"].mean(), expected, rtol=2e-5)


def test_the_mask_head_its_losses_and_its_export(tmp_path):
    theirs = peer("Detr", [1, 2, 3, 4], "Segmentation", d_model=128, heads=8)
    theirs.save_pretrained(tmp_path / "theirs")
    net, rng, sizes = vit_jax.load(tmp_path / "theirs"), np.random.default_rng(0), SIZES[:2]
    rows, columns = np.indices((96, 160))
    is_real = (rows < sizes[:, :1, None]) & (columns < sizes[:, 1:, None])
    images = rng.standard_normal((2, 96, 160, 3), np.float32) * is_real[..., None]
    boxes, labels = (
        random_boxes(rng, 2, 3, size=(1, 1), least=0.2),
        np.int32([[0, 2, 1], [1, -1, -1]]),
    )
    targets = Targets(
        boxes * geometry.extent(sizes)[:, None],
        labels,
        masks=np.float32(rng.random((2, 3, 5, 5)) > 0.4),
    )
    masks, centred = (
        np.float32(on_canvas(targets, *[(96, 160)] * 2) >= 0.5),
        np.array(geometry.to_centres(boxes)),
    )
    wanted = [
        {
            k: torch.tensor(x[n, :count])
            for k, x in dict(boxes=centred, class_labels=np.int64(labels), masks=masks).items()
        }
        for n, count in enumerate((3, 1))
    ]
    inputs = torch.tensor(images).permute(0, 3, 1, 2), torch.tensor(is_real).long()
    with torch.no_grad():
        output = theirs(*inputs, labels=wanted)

    def ours(model):
        guesses = model.outputs(images, sizes)
        every = model.mask_head(guesses.more, np.indices((2, 7))[1])[..., 0]
        return every, model.criterion(guesses, sizes, model.with_usual((96, 160), sizes, targets))

    every, losses = jax.jit(lambda x: net.model.apply(x, method=ours))(net.variables)
    np.testing.assert_allclose(every, output.pred_masks, atol=2e-5)
    for name in ("mask", "dice"):
        np.testing.assert_allclose(
            losses[f"{name}_loss"].mean(), output.loss_dict[f"loss_{name}"], rtol=2e-5
        )
    vit_jax.export(net, tmp_path / "ours", "transformers")
    with torch.no_grad():
        assert_close(load(tmp_path / "ours")(*inputs).pred_masks, output.pred_masks)


def test_an_exported_detr_finds_the_same_objects_in_transformers(tmp_path):
    peer("Detr", [4]).save_pretrained(tmp_path / "theirs")
    net = vit_jax.load(tmp_path / "theirs", resolution=(96, 128), labels=["a", "b", "c"])
    vit_jax.export(net, out := tmp_path / "ours", "transformers")
    picture = Image.fromarray(
        np.random.default_rng(0).integers(256, size=(150, 200, 3), dtype="u1")
    )
    processor = transformers.AutoImageProcessor.from_pretrained(out, backend="pil")
    with torch.no_grad():
        output = (model := load(out))(**processor(picture, return_tensors="pt"))
    (expected,) = processor.post_process_object_detection(output, 0.0, [(150, 200)])
    order = expected["scores"].argsort(descending=True)
    (found,) = net.predict([picture], threshold=0.0)
    assert [x["label"] for x in found["objects"]] == [
        model.config.id2label[n] for n in expected["labels"][order].tolist()
    ]
    assert_close([x["score"] for x in found["objects"]], expected["scores"][order])
    boxes = expected["boxes"][order].numpy().clip(0, [200, 150] * 2)
    np.testing.assert_allclose([x["box"] for x in found["objects"]], boxes, atol=1e-2)
    assert vit_jax.load(out).predict([picture], threshold=0.0) == [found]


def pyramid(rng, grid):
    maps = [rng.standard_normal((*shape, 3), np.float32) for shape in grid.shapes]
    rows = np.concatenate([x.reshape(-1, 3) for x in maps])
    return rows, [torch.tensor(x).permute(2, 0, 1)[None] for x in maps]


def test_crops():
    rng, grid = np.random.default_rng(0), Grid.over((256, 320), (16, 32, 64))
    rows, maps = pyramid(rng, grid)
    boxes = random_boxes(rng, 40, size=(256, 320)) * 1.4 - 50  # Some are past the edges.
    levels = np.log2(np.sqrt(geometry.area(boxes)) / 56).astype(int).clip(0, 2)
    assert {*levels} == {0, 1, 2}
    for box, level, found in zip(boxes, levels, sampling.crops(rows, grid, boxes, 5), strict=True):
        how = dict(spatial_scale=1 / grid.strides[level], sampling_ratio=2, aligned=True)
        assert_close(
            found,
            ops.roi_align(maps[level], [torch.tensor(box[None])], 5, **how)[0].permute(1, 2, 0),
        )


def test_deformable_convolution():
    rng, grid = np.random.default_rng(0), Grid.over((48, 64), (8, 16))
    (rows, maps), kernel = pyramid(rng, grid), rng.standard_normal((3, 3, 3, 4), np.float32)
    offsets = 2 * rng.standard_normal((len(rows), 9, 2), np.float32)
    found = sampling.deformed_patches(rows, grid, offsets) @ kernel.reshape(-1, 4)
    # torchvision counts from each tap's usual place, and y first.
    theirs = np.float32(offsets[..., ::-1] - (np.indices((3, 3)).reshape(2, -1).T - 1))
    for level, x in enumerate(maps):
        shifts = torch.tensor(theirs[grid.levels == level].reshape(1, *x.shape[2:], 18)).permute(
            0, 3, 1, 2
        )
        expected = ops.deform_conv2d(x, shifts, torch.tensor(kernel).permute(3, 2, 0, 1), padding=1)
        assert_close(found[grid.levels == level], expected[0].flatten(1).T)


def test_suppression_and_overlaps():
    rng = np.random.default_rng(0)
    boxes, scores, groups = (
        random_boxes(rng, 300),
        rng.random(300, np.float32),
        rng.integers(3, size=300),
    )
    expected = ops.batched_nms(*map(torch.tensor, (boxes, scores, groups)), 0.3).tolist()
    kept, left = suppress(jax.numpy.array(boxes), scores, groups, 0.3, 300)
    assert kept[left > 0].tolist() == expected and len(expected) < 150
    pairs = geometry.generalised_iou(boxes[:, None], boxes)
    assert_close(pairs, ops.generalized_box_iou(*[torch.tensor(boxes)] * 2))
