import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import vit_jax
from vit_jax.core.trees import named_leaves
from vit_jax.data.image.preprocessing import Preprocessing
from vit_jax.io.publishing import publish
from vit_jax.models.common.model import zeros
from vit_jax.models.common.registry import find_model
from vit_jax.tasks.common.predictor import find_predictor
from vit_jax.tasks.segmentation.settings import Segmenting
from vit_jax.weights import native
from vit_jax.weights.description import Description

ROOT = Path(__file__).resolve().parents[2]
SMALL = dict(patch_size=4, width=16, depth=2, heads=2, mlp_dim=24)
STAGED = dict(widths=(8, 12), depths=(2, 1), heads=(2, 3))
REDUCING = STAGED | dict(mlp_ratios=(2, 1), reductions=(2, 1))
SMALL_FAMILIES = dict(
    deit=SMALL | dict(distillation_token=True, pool="distilled", layer_scale=0.1),
    hybrid=SMALL | dict(patch_size=1, stem_depths=(1,), stem_width=4, groups=2),
    swin=dict(patch_size=2, width=8, depths=(2, 1), heads=(2, 4), window=3),
    convnext=dict(patch_size=2, widths=(8, 12), depths=(1, 1)),
    resnet=dict(width=4, depths=(1, 1)),
    bit=dict(width=4, depths=(1, 1), groups=2),
    mixer=dict(patch_size=4, width=16, depth=2, token_mlp_dim=6, mlp_dim=24),
    regnet=dict(widths=(8, 16), depths=(1, 1), group_width=4, stem_width=4),
    efficientnet=dict(widths=(8, 12), depths=(2, 1), expansions=(1, 2), kernel_sizes=(3, 5))
    | dict(shrinks=(2, 2), stem_width=8, pool_width=16),
    botnet=dict(width=4, depths=(1, 2), heads=2),
    pvt=REDUCING,
    twins=REDUCING | dict(window=3),
    cmt=REDUCING | dict(stem_width=4, pool_width=16),
    shuffle=STAGED | dict(window=3, stem_width=4),
    volo=STAGED | dict(patch_size=4, stem_width=8),  # Of 4, one random layer passes nothing.
    coatnet=dict(widths=(8, 12), depths=(1, 2), stem_width=4, conv_stages=1, head_width=4),
    cpvt=SMALL,
    ceit=SMALL | dict(patch_size=1, stem_width=4),
    t2t_vit=SMALL | dict(token_width=8),
    tnt=dict(patch_size=8, width=16, depth=2, heads=2, word_width=4, word_heads=2),
    vmoe=SMALL | dict(experts=4),
)
TINY_RUN = {
    **{f"model.{option}": value for option, value in SMALL.items()},
    "model.depth": 1,
    "resolution": "8x12",
    "optimizer": "adamw",
    "base_lr": 0.02,
    "batch": 8,
    "total_steps": 12,
    "augment.shift": 0,
    "augment.min_crop_area": 0.5,
    "augment.flip": True,
    "model.drop_path": 0.0,
    "checkpoint_every": 6,
}
TINTS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}


def slow_but(cases, *places):
    """Parameters of a test, of which only those at `places` run every time."""
    rows = [case if isinstance(case, tuple) else (case,) for case in cases]
    assert max(places) < len(rows)
    return [
        pytest.param(*row, marks=() if place in places else pytest.mark.slow)
        for place, row in enumerate(rows)
    ]


def train_tiny(workdir, dataset, **overrides):
    return vit_jax.train("pretrain:digits", workdir, dataset=dataset, **TINY_RUN | overrides)


def family_fields(family):
    run = {field: value for field, value in TINY_RUN.items() if not field.startswith("model.")}
    model = {f"model.{option}": value for option, value in SMALL_FAMILIES[family].items()}
    return run | {"model.name": family, **model, "resolution": "16x24", "checkpoint_every": 100}


def train_family(family, workdir, dataset, **overrides):
    fields = family_fields(family) | overrides
    return vit_jax.train("pretrain:digits", workdir, dataset=dataset, **fields)


def tiny_command(workdir, dataset, **overrides):
    fields = TINY_RUN | {"dataset": dataset} | overrides
    flags = [f"--config.{field}={value}" for field, value in fields.items()]
    return ["train", "--config=pretrain:digits", f"--workdir={workdir}", *flags]


def run_python(*args, devices=1, cwd=None):
    env = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, *map(str, args)]
    done = subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def train_on(devices, workdir, fields):
    """In a process of its own, with so many devices."""
    train = "vit_jax.train('pretrain:digits', sys.argv[1], **json.loads(sys.argv[2]))"
    program = f"import json, sys, vit_jax; {train}"
    run_python("-c", program, workdir, json.dumps(fields), devices=devices)


def write_image(path, tint="red", size=(20, 14), seed=0):
    noise = np.random.default_rng(seed).integers(-40, 40, (*size[::-1], 3))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((TINTS.get(tint, (128,) * 3) + noise).astype(np.uint8)).save(path)
    return path


def write_class_folders(root, counts, seed=0):
    for name, count in counts.items():
        for n in range(count):
            write_image(root / name / f"{n}.png", name, seed=100 * seed + n)
    return root


def metrics(workdir, name):
    lines = map(json.loads, (Path(workdir) / "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line[name]) for line in lines if name in line]


def saved_steps(workdir):
    return sorted(int(path.name) for path in Path(workdir).glob("checkpoints/[0-9]*"))


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def random_images(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)


def random_variables(model, *inputs, scale=0.3, **static):
    """Every parameter random: at initialisation the zero head would hide any fault."""
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(functools.partial(model.init, **static), jax.random.key(0), *inputs)

    def draw(path, x):
        is_variance = path[-1].key == "var"
        return np.float32(
            rng.uniform(0.5, 2, x.shape) if is_variance else rng.normal(0, scale, x.shape)
        )

    return jax.tree.map_with_path(draw, shapes)


def assert_close(actual, expected, tolerance=2e-5):
    """Relative to the largest expected value, where that is above 1."""
    expected = np.asarray(expected)
    assert np.shape(actual) == expected.shape
    scale = max(np.abs(expected).max(), 1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=False)


def assert_trees_close(actual, expected, tolerance=2e-5):
    actual, expected = named_leaves(actual), named_leaves(expected)
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_close(actual[name], expected[name], tolerance)


def flip_weight_bit(checkpoint, item="variables"):
    """In the middle of the largest file, which holds the arrays."""
    files = [file for file in (checkpoint / item).rglob("*") if file.parent.name == "d"]
    for file in files:
        data = bytearray(file.read_bytes())
        if len(data) > 2000:
            data[len(data) // 2] ^= 1
            file.write_bytes(data)


@contextlib.contextmanager
def start_command(arguments, *, package="vit_jax", devices=2, environment=None):
    """A command in a process of its own, which is killed on leaving. `errors()` is its stderr."""
    env = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", f"{package}.main", *map(str, arguments)]
    with (
        tempfile.NamedTemporaryFile() as errors,
        subprocess.Popen(
            command, env=env | (environment or {}), stdout=subprocess.PIPE, stderr=errors, text=True
        ) as job,
    ):
        job.errors = Path(errors.name).read_text
        try:
            yield job
        finally:
            job.kill()


def wait_for_step(job, workdir, step):
    file = workdir / "metrics.jsonl"
    while not (file.exists() and f'{{"step": {step},' in file.read_text()):
        assert job.poll() is None, job.errors()[-3000:]
        time.sleep(0.02)


def random_net(name, size=(8, 12), classes=3, channels=3, scale=0.3, view=None, **options):
    """What `load` would give for a model whose every weight is random."""
    view = view or Preprocessing(size, channels)
    model = vit_jax.create_model(name, classes, dtype="float32", **options)
    variables = random_variables(model, zeros(view.shape), scale=scale)
    labels = tuple(f"class {n}" for n in range(classes)) or None
    known = Description(name, find_model(name).resolve(options), classes, labels, view)
    if "decoder" in known.options:
        known = Segmenting().into(known)
    return find_predictor(known)(model, variables, known)


def write_native(folder, description, arrays):
    publish(folder, native.pack(description.to_json(), arrays))


def random_pixels(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def random_inputs(net, count=2):
    return jax.tree.map(lambda view: random_images(count, *view.shape), net.preprocess.blank())


def photos(root, *names):
    """No two are alike."""
    paths = [root / name for name in names]
    return [write_image(path, seed=zlib.crc32(os.fsencode(path))) for path in paths]


needs_two_devices = pytest.mark.skipif("jax.device_count() < 2", reason="needs two devices")
