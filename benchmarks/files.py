"""Checks what comes in and what goes out against other programs.

python benchmarks/files.py images FOLDER    # Its exif/, pngsuite/ and jpeg/, against others.
python benchmarks/files.py exports FOLDER   # Fine-tunes a ViT-B/16 on it, and exports that.
"""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
import png
from figures import Figure, run_named, timed_training

import vit_jax
from vit_jax.data.image.decoding import decode
from vit_jax.data.media import IMAGES

# Each gets the export, the images and a file for the logits, and cannot import this package.
PRELUDE = "import sys, numpy as np; sys.modules['vit_jax'] = None; images = np.load(sys.argv[2])\n"
READERS = dict(
    transformers="""
import torch, transformers
model = transformers.AutoModelForImageClassification.from_pretrained(sys.argv[1]).eval()
np.save(sys.argv[3], model(torch.from_numpy(images).movedim(-1, 1)).logits.detach())
""",
    stablehlo="""
import jax
program = jax.export.deserialize(open(sys.argv[1] + "/model.stablehlo", "rb").read())
np.save(sys.argv[3], np.concatenate([program.call(images[:1]), program.call(images[1:])]))
""",
)


def gaps(file: Path, expected: np.ndarray) -> np.ndarray:
    return abs(np.asarray(decode(file), float) - expected)


def by_pypng(file: Path) -> np.ndarray:
    width, height, rows, about = png.Reader(bytes=file.read_bytes()).asRGBA()
    values = np.array(list(rows)).reshape(height, width, 4) / (2 ** about["bitdepth"] - 1)
    return 255 * (values[..., :3] * values[..., 3:] + 1 - values[..., 3:])


def by_ffmpeg(file: Path) -> np.ndarray:
    with av.open(str(file)) as container:
        return next(container.decode(video=0)).to_ndarray(format="rgb24")


def images(scratch: Path, data: Path) -> Iterator[Figure]:
    """In grey levels of 255. JPEG decoders may differ in how they enlarge the colour planes."""
    first, *turned = sorted(data.glob("exif/*.jpg"))
    upright = by_ffmpeg(first)
    worst = max(gaps(file, upright).mean() for file in (first, *turned))
    wrong = min(
        gaps(first, upright[::rows, ::columns]).mean() for rows, columns in ((1, -1), (-1, 1))
    )
    measured = f"{worst:.1f}, mirrored {wrong:.1f}"
    yield Figure(
        f"{1 + len(turned)} orientations, mean gap", measured, "a fifth", worst < wrong / 5
    )
    worst = max(gaps(file, by_pypng(file)).max() for file in data.glob("pngsuite/*.png"))
    yield Figure("PNGs, largest gap to pypng", f"{worst:.2f}", "under 2", worst < 2)
    for file in (first, *sorted(data.glob("jpeg/*.jpg"))):
        mean = gaps(file, by_ffmpeg(file)).mean()
        yield Figure(f"{file.name}, to FFmpeg", f"{mean:.2f}", "a mean under 2", mean < 2)


def exports(scratch: Path, data: Path) -> Iterator[Figure]:
    fields = dict(init="google/vit-base-patch16-224", dataset=data, resolution=256, total_steps=4)
    fields |= dict(probe=False, use_best=False, eval_split="holdout", dtype="float32")
    timed_training("vit_jax", "finetune", run := scratch / "run", 30, **fields)
    net, photos = vit_jax.load(run), IMAGES.find(data)
    np.save(
        inputs := scratch / "images.npy", [net.preprocess(x) for x in photos[:: len(photos) // 4]]
    )
    expected = np.asarray(net(np.load(inputs)))
    yield Figure("the logits' spread", f"{np.ptp(expected):.2f}")
    for format in ("native", "npz", "transformers", "stablehlo"):
        out, file = scratch / f"export.{format}", scratch / "logits.npy"
        words = ["-m", "vit_jax.main", "export", str(run), str(out), f"--format={format}"]
        words += ["--approximate"] * (format == "npz")  # Its GELU is not Google's.
        subprocess.run([sys.executable, *words], check=True, stdout=sys.stderr)
        if format in READERS:
            subprocess.run(
                [sys.executable, "-c", PRELUDE + READERS[format], out, inputs, file], check=True
            )
        found = np.load(file) if format in READERS else vit_jax.load(out)(np.load(inputs))
        gap = float(abs(found - expected).max())
        yield Figure(format, f"{gap:.1e}", "1e-4", gap < 1e-4)


if __name__ == "__main__":
    sys.exit(run_named(__doc__, images, exports))
