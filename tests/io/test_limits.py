"""Files that declare more than they hold, or that would have code run."""

import gzip
import io
import json
import struct
import sys
import zipfile
import zlib

import numpy as np
import pytest
from helpers import SMALL, random_net, run_python
from PIL import Image

import vit_jax
from vit_jax import UserError
from vit_jax.data.image.decoding import Encoded, opened
from vit_jax.data.sources.tfds import Prepared
from vit_jax.io import limits
from vit_jax.io.text_files import read_text
from vit_jax.weights.checkpoints import seal

# Under a cap on memory and on processor time, so that a reader which believes a file is killed.
CAPPED = """
import pathlib, resource, sys, jax, psutil, vit_jax
from vit_jax.data.image import decoding as images
from vit_jax.data.points import decoding as point_files
from vit_jax.data.sources import arrays, idx
from vit_jax.io.text_files import read_text
load, _ = vit_jax.load, jax.numpy.ones(1).block_until_ready()
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 2**30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(sum(psutil.Process().cpu_times()[:2])) + 30,) * 2)
readers = dict(png=images.decode, npy=arrays.read_npy, gz=read_text, idx=idx.read_folder)
readers["off"] = lambda path: point_files.read_cloud(path, 8)
for path in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    try:
        print(path.name, "was read:", readers.get(path.suffix[1:], load)(path))
    except vit_jax.UserError as error:
        print(path.name, error)
"""


def png_of(width, height):
    Image.new("L", (1, 1)).save(file := io.BytesIO(), "PNG")
    data = bytearray(file.getvalue())
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


def npy_of(*shape):
    header = dict(descr="<f4", fortran_order=False, shape=shape)
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    return file.getvalue()


def edited(folder, format, change):
    vit_jax.export(random_net("vit", **SMALL), folder, format)
    file = folder / ("vit_jax.json" if format == "native" else "config.json")
    change(content := json.loads(file.read_text()))
    file.write_text(json.dumps(seal(content) if format == "native" else content))
    return folder


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")
def test_false_sizes_are_refused_under_a_cap_on_memory_and_time(tmp_path):
    (tmp_path / "huge.png").write_bytes(png_of(16_000, 16_000))
    (tmp_path / "huger.png").write_bytes(png_of(2**30, 2**30))
    (tmp_path / "array.npy").write_bytes(npy_of(10**6, 10**6))
    (tmp_path / "mesh.off").write_text("OFF\n999999999999 1 0\n")
    (tmp_path / "line.gz").write_bytes(gzip.compress(b"a" * 2**24) * 8)
    (tmp_path / "lines.gz").write_bytes(gzip.compress(b"a\n" * 2**23) * 128)
    (tmp_path / "set.idx").mkdir()
    for name in ("train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"):
        (tmp_path / "set.idx" / name).write_bytes(gzip.compress(bytes(2**24)) * 128)
    with zipfile.ZipFile(tmp_path / "header.npz", "w") as archive:
        archive.writestr("embedding/kernel.npy", npy_of(10**6, 10**6))
    with zipfile.ZipFile(tmp_path / "bomb.npz", "w") as archive:
        archive.writestr("embedding/kernel.npy", npy_of(2**29))
        archive.infolist()[0].file_size = 2**31 - 1
    edited(tmp_path / "deep", "transformers", lambda x: x.update(num_hidden_layers=10**6))
    edited(tmp_path / "wide", "transformers", lambda x: x.update(intermediate_size=10**12))
    edited(
        tmp_path / "large",
        "native",
        lambda x: x["meaning"]["preprocessing"].update(resolution=10**6),
    )
    header = json.dumps({"a": dict(dtype="F32", shape=[2**38], data_offsets=[0, 2**40])}).encode()
    tensors = edited(tmp_path / "tensors", "transformers", dict) / "model.safetensors"
    tensors.write_bytes(struct.pack("<Q", len(header)) + header)
    expected = {
        "array.npy": "declares the shape (1000000, 1000000)",
        "bomb.npz": "unpacks to over 200 times",
        "deep": "declares more blocks",
        "header.npz": "declares the shape (1000000, 1000000)",
        "huge.png": "over 250,000,000 pixels",
        "huger.png": "over 250,000,000 pixels",
        "large": "more pixels than 4096x4096",
        "line.gz": "a line of over 16,777,216 characters",
        "lines.gz": "unpacks to over 200 times",
        "mesh.off": "cut short",
        "set.idx": "unpacks to over 200 times",
        "tensors": "is damaged",
        "wide": "declares mlp_dim=1000000000000",
    }
    said = dict(line.split(" ", 1) for line in run_python("-c", CAPPED, tmp_path).splitlines())
    assert {name: said[name] for name, part in expected.items() if part not in said[name]} == {}


def test_the_limits_lie_above_what_users_bring(tmp_path):
    with opened(Encoded(png_of(16_320, 12_240), "200 megapixels")) as photo:
        assert photo.size == (16_320, 12_240)
    text = "a" * limits.LINE_CHARACTERS + "\r\nb"
    (tmp_path / "a.txt").write_text(text)
    assert read_text(tmp_path / "a.txt") == text


@pytest.mark.parametrize("shard", ["../a.safetensors", "/a.safetensors", "..", "..\\a", "C:a", 3])
def test_a_shard_index_stays_in_its_folder(shard, tmp_path):
    folder = edited(tmp_path / "model", "transformers", dict)
    (folder / "model.safetensors").rename(tmp_path / "a.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))
    with pytest.raises(UserError, match="missing or wrong" if shard == 3 else "outside its folder"):
        vit_jax.load(folder)


def test_no_metadata_makes_code_run(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("class Model: ...\n")
    monkeypatch.syspath_prepend(tmp_path)
    changes = [
        lambda x: x["meaning"].update(model="planted.Model"),
        lambda x: x["meaning"].update(model="planted"),
        lambda x: x["meaning"]["options"].update(activation="planted.Model"),
        lambda x: x["meaning"]["options"].update(parent="planted"),
        lambda x: x["meaning"]["preprocessing"].update(kind="planted.Model"),
    ]
    for number, change in enumerate(changes):
        with pytest.raises(UserError):
            vit_jax.load(edited(tmp_path / str(number), "native", change))
    remote = {"auto_map": {"AutoModel": "planted.Model"}, "architectures": ["planted.Model"]}
    vit_jax.load(edited(tmp_path / "remote", "transformers", lambda x: x.update(remote)))
    (tmp_path / "features.json").write_text(json.dumps({"pythonClassName": "planted.Model"}))
    with pytest.raises(UserError, match="needs the code 'planted'"):
        Prepared.open(tmp_path)
    assert "planted" not in sys.modules
