"""Our ViT as the commands run it, and the stock one."""

import sys
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np
from ml_collections import ConfigDict

import seq2seq
import vit_jax
from contenders import stock
from contenders.protocol import CLASSES, Case, Entry, serve
from vit_jax.core.trees import named_leaves
from vit_jax.data.boxes.objects import to_corners
from vit_jax.data.image.preprocessing import Preprocessing
from vit_jax.data.video.preprocessing import Clips
from vit_jax.models.common.shapes import abstract_variables
from vit_jax.runtime import meshes
from vit_jax.runtime.allocator import restart_for_huge_pages, reuse_freed_memory
from vit_jax.tasks.classification.task import Classification
from vit_jax.training.fitting import fit
from vit_jax.training.task import create_task
from vit_jax.weights.description import Description


def default_config(case: Case) -> ConfigDict:
    """The classification task's defaults: AdamW, and gradient clipping, which no peer pays for."""
    config = Classification.default_config()
    config.model.name = case.model
    config.update(batch=case.batch, dtype=case.dtype, resolution=case.resolution, base_lr=1e-4)
    config.update(num_classes=CLASSES, train_size=1_000_000, total_steps=1000)
    config.sam.rho = case.sam_rho
    return config


def ours(case: Case) -> Entry:
    reuse_freed_memory()
    if case.tokens:
        return _bert(case)
    if case.size == "detr":
        return _detr(case)
    pixels, labels = _examples(case)
    if case.work == "inference":
        name, size = case.model, (case.resolution, case.resolution)
        view = Clips(size, frames=case.frames) if case.frames else Preprocessing(size)
        if case.size == "siglip":
            model = vit_jax.create_model(name := "vit_b16", 0, dtype=case.dtype, pool="attention")
        else:
            model = vit_jax.create_model(name, CLASSES, dtype=case.dtype)
        variables = jax.device_put(_drawn(abstract_variables(model, view.shape)))
        net = vit_jax.Pretrained(model, variables, Description(name, {}, CLASSES, None, view))
        images = jax.device_put(view.normalize(pixels))
        return _entry(case.dtype, lambda _: (None, net(images)), None)

    config = default_config(case)
    if case.size == "mae":
        fields = dict(batch=case.batch, dtype=case.dtype, accum_steps=1, grad_norm_clip=1.0)
        config = vit_jax.load_config("selfsupervised:mae_imagenet", **fields)
    return _training(create_task(config, planning=True), dict(input=pixels, label=labels))


def _training(task: Any, batch: dict[str, Any]) -> Entry:
    stepper = fit(task).stepper
    jax.set_mesh(stepper.mesh)
    batch = meshes.shard_batch(batch, stepper.mesh)
    state = stepper.create_state(named_leaves(_drawn(stepper.abstract_state.model_variables())))
    return _entry(task.config.dtype, lambda state: stepper.step(state, batch), state)


def _detr(case: Case) -> Entry:
    fields = dict(batch=case.batch, dtype=case.dtype, resolution=case.resolution, accum_steps=1)
    task: Any = create_task(vit_jax.load_config("detect:detr_coco", **fields), planning=True)
    pixels = _examples(case)[0]
    if case.work == "inference":
        variables = jax.device_put(_drawn(task.abstract_variables))
        net = task.Predictor(task.model, variables, task.description)
        images = jax.device_put(task.preprocessing.normalize(pixels))
        return _entry(case.dtype, lambda _: (None, net(images)), None)
    boxes = case.resolution * np.float32(to_corners(np.array([case.boxes] * case.batch), "cxcywh"))
    batch = dict(boxes=boxes, labels=np.ones((case.batch, len(case.boxes)), np.int32))
    sizes = np.full((case.batch, 2), case.resolution, np.int32)
    return _training(task, batch | dict(input=pixels, size=sizes))


def _drawn(variables: Any) -> Any:
    """Weights of a usual size. A model's own initialisers would take long to compile."""
    rng = np.random.default_rng(0)

    def draw(path: Any, like: Any) -> np.ndarray:
        return 0.02 * rng.standard_normal(like.shape, "f") + (path[-1].key in ("scale", "var"))

    return jax.tree.map_with_path(draw, variables)


def _bert(case: Case) -> Entry:
    model = seq2seq.create_model(case.model, 30_522, num_classes=2, dtype=case.dtype)
    ids, unused = jax.device_put(np.array(case.ids)), cast(Any, None)
    net = seq2seq.TextEncoder(model, jax.jit(model.init)(jax.random.key(0), ids), unused)
    return _entry(case.dtype, lambda _: (None, net(ids)), None)


def stock_flax(case: Case) -> Entry:
    pixels, labels = _examples(case)
    images, labels = jax.device_put((Preprocessing().normalize(pixels), labels))
    if case.work == "inference":
        variables = jax.jit(lambda: stock.initial_state(case)[0])()
        forward = jax.jit(stock.StockViT(*case.dimensions).apply)
        return _entry("float32", lambda _: (None, forward(variables, images)), None)
    step = jax.jit(stock.training_step(case), donate_argnums=0)
    state = jax.jit(lambda: stock.initial_state(case))()
    return _entry("float32", lambda state: step(state, images, labels), state)


def matmul(case: Case) -> Entry:
    """Two products of the MLP's shapes, on `batch` rows."""
    width = case.dimensions[0]
    shapes = (case.batch, width), (width, 4 * width), (4 * width, width)
    arrays = [jax.random.normal(jax.random.key(0), shape, case.dtype) for shape in shapes]
    reuse_freed_memory()
    product = jax.jit(lambda x, up, down: x @ up @ down)
    return _entry(case.dtype, lambda _: (None, product(*arrays)), None)


def _examples(case: Case) -> tuple[np.ndarray, Any]:
    rng, side = np.random.default_rng(0), case.resolution
    pixels = rng.integers(256, size=(*case.leading, side, side, 3), dtype=np.uint8)
    return pixels, rng.integers(CLASSES, size=case.batch, dtype=np.int32)


def _entry(precision: str, advance: Callable[[Any], tuple[Any, Any]], state: Any) -> Entry:
    def run(repeats: int) -> None:
        nonlocal state
        for _ in range(repeats):
            state, result = advance(state)
        jax.block_until_ready((state, result))

    def device_peak() -> int | None:
        return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")

    jax.block_until_ready(state)
    return Entry(precision, {"jit": run}, device_peak)


if __name__ == "__main__":
    if sys.argv[1] == "ours":
        restart_for_huge_pages()
    serve({"ours": ours, "stock Flax": stock_flax, "matmul": matmul})
