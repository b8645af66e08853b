"""Checks the families beyond ViT, through the commands.

python benchmarks/backbones.py digits         # A small model of each learns.
python benchmarks/backbones.py real FOLDER    # Real weights. FOLDER: photos with a labels.tsv.
python benchmarks/backbones.py timm           # Against timm itself, in the Python of --peers.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from figures import Figure, command, report, timed_training

import vit_jax
from vit_jax.data.media import IMAGES

_VIT: dict[str, Any] = dict(width=64, depth=3, heads=4, mlp_dim=128)
# The resolution, and the model's options. A ResNet's stem leaves a quarter of each side, and Swin
# normalises each patch, which would leave nothing of a single grey pixel.
SMALL: dict[str, tuple[int, dict[str, Any]]] = dict(
    deit=(8, _VIT | dict(patch_size=4, distillation_token=True, pool="distilled")),
    hybrid=(16, _VIT | dict(depth=1, patch_size=1, stem_depths=1, stem_width=16, groups=4)),
    swin=(16, dict(patch_size=4, width=32, depths="2,2", heads="2,4", window=2)),
    convnext=(8, dict(patch_size=2, widths="32,64", depths="1,1")),
    resnet=(16, dict(width=16, depths="1,1")),
    bit=(16, dict(width=16, depths="1,1", groups=4)),
    mixer=(8, dict(patch_size=2, width=48, depth=2, token_mlp_dim=32, mlp_dim=96)),
)
IN_TIMM = """
import sys, numpy as np, timm, torch
from timm.models._hub import save_for_hf
torch.manual_seed(0)
model = timm.create_model(sys.argv[1], pretrained="." in sys.argv[1]).eval()
if "." not in sys.argv[1]:
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
save_for_hf(model, sys.argv[2], safe_serialization=True)
images = torch.randn(2, 3, 224, 224)
with torch.no_grad():
    np.savez(sys.argv[2] + "/expected", images=images.permute(0, 2, 3, 1), logits=model(images))
"""


def digits(scratch: Path) -> Iterator[Figure]:
    for family, (side, options) in SMALL.items():
        fields = {
            f"model.{option}": value for option, value in (dict(name=family) | options).items()
        }
        fields |= dict(resolution=side, epochs=20)
        result, duration = timed_training(
            "vit_jax", "pretrain:digits", scratch / family, 2, **fields
        )
        accuracy = result["eval/accuracy"]
        yield Figure(family, f"{accuracy:.1%} in {duration.measured}", "90%", accuracy >= 0.9)


def real(data: Path) -> Iterator[Figure]:
    """Needs the parity extra."""
    import torch
    import transformers

    for name, kind, output in (
        ("microsoft/resnet-50", transformers.ResNetForImageClassification, "logits"),
        ("facebook/dinov2-small", transformers.Dinov2Model, "pooler_output"),
    ):
        net = vit_jax.load(name)
        images = np.stack([net.preprocess(file) for file in IMAGES.find(data)[:4]])
        with torch.no_grad():
            expected = kind.from_pretrained(name).eval()(
                torch.from_numpy(images).permute(0, 3, 1, 2)
            )
        gap = float(np.abs(net(images) - expected[output].numpy()).max())
        yield Figure(name, f"gap of {gap:.1e}", "1e-4", gap < 1e-4)
    for name in ("microsoft/resnet-50", "timm/resnet50.a1_in1k"):
        (result,), _ = command("vit_jax", "evaluate", name, f"--dataset={data}", "--json")
        yield Figure(name, f"{round(result['accuracy'] * result['count'])} of {result['count']}")


def timm(scratch: Path, peers: str) -> Iterator[Figure]:
    for name in ("vit_tiny_patch16_224", "deit_tiny_distilled_patch16_224", "resnet50.a1_in1k"):
        subprocess.run([peers, "-c", IN_TIMM, name, folder := scratch / name], check=True)
        saved = np.load(folder / "expected.npz")
        gap = np.abs(vit_jax.load(folder)(saved["images"]) - saved["logits"]).max()
        gap /= max(np.abs(saved["logits"]).max(), 1)
        yield Figure(name, f"gap of {gap:.1e}", "2e-5", bool(gap < 2e-5))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("name", choices=("digits", "real", "timm"))
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--peers", default=sys.executable, metavar="PYTHON")
    args = parser.parse_args()
    if args.name == "real" and not args.folder:
        parser.error("real needs a folder of photos")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        runs = dict(digits=digits(scratch), real=real(args.folder), timm=timm(scratch, args.peers))
        return report(runs[args.name])


if __name__ == "__main__":
    sys.exit(main())
