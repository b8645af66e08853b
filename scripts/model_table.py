"""Prints the table of docs/models.md, from `vit-jax models`."""

import json
import re
import subprocess
import sys

# What a small random model of each family is compared with in the tests.
REFERENCES = {
    "vit": "transformers, NumPy",
    "deit": "transformers",
    r"r\d*_vit": "NumPy",
    "swin|convnext|resnet|bit": "transformers",
    "mixer": "NumPy",
    "perceiver": "transformers' parts",
    r"vivit_\w16|timesformer_(space_|joint_)?b16": "transformers, NumPy",
    "vivit_factorised|timesformer_(sparse|axial)": "NumPy",
}
REAL_WEIGHTS = ("vit_b16", "resnet50")


def main() -> None:
    listed = subprocess.check_output([sys.executable, "-m", "vit_jax.main", "models", "--json"])
    print("| Name | Parameters | Multiply-adds | The family is verified against |")
    print("|---|--:|--:|---|")
    for model in json.loads(listed):
        name = model["name"]
        (reference,) = (text for start, text in REFERENCES.items() if re.match(start, name))
        reference += "; this size with real weights too" * (name in REAL_WEIGHTS)
        print(f"| `{name}` | {model['params']:,} | {model['macs'] / 1e9:.1f}G | {reference} |")


if __name__ == "__main__":
    main()
