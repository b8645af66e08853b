"""The distribution vit-seq2seq. Tool settings are in pyproject.toml."""

import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
VERSION = re.findall(r'__version__ = "(.+)"', (ROOT / "vit_jax/__init__.py").read_text())[0]

setup(
    name="vit-seq2seq",
    version=VERSION,
    description="Vision Transformers and encoder-decoders in JAX and Flax",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license_expression="Apache-2.0",
    python_requires=">=3.11",
    packages=[*find_packages(include=["vit_jax*", "seq2seq*"]), "vit_jax.configs"],
    package_dir={"vit_jax.configs": "configs"},
    package_data={"vit_jax": ["py.typed", "*.pyi"], "seq2seq": ["py.typed", "*.pyi"]},
    entry_points={
        "console_scripts": ["vit-jax = vit_jax.main:main", "seq2seq = seq2seq.main:main"]
    },
    install_requires=[
        "av>=18",
        "babel>=2.14",  # The names of languages.
        "beautifulsoup4>=4.12",  # Bytes to text.
        "clu>=0.0.12",
        "einops>=0.8",
        "etils[epath]>=1.13",
        "filelock",  # jax needs it to bound its cache.
        "flatbuffers",  # jax needs it to write StableHLO.
        "flax>=0.12.8",
        "google-crc32c>=1.5",
        "grain>=0.2.19",
        "huggingface_hub>=1.0",
        "importlib_resources",  # tensorflow-datasets needs it, and does not say so.
        "jax>=0.10,<0.13",
        "lazy_loader>=0.4",
        "matplotlib>=3.8",
        "ml_collections>=1.1",
        "numpy>=2",
        "optax>=0.2.9",
        "orbax-checkpoint>=0.12",
        "pi-heif>=1.0",
        "pillow>=11",
        "psutil>=5.9",
        "protobuf>=4",
        "pyarrow>=17",
        "pycocotools>=2.0.8",
        "pydantic>=2.8",
        "python-calamine>=0.4",
        "pyyaml>=6",
        "qwix>=0.1.10",
        "sacrebleu>=2.4",
        "safetensors>=0.5",
        "scikit-learn>=1.5",
        "scipy>=1.13",
        "sentencepiece>=0.2",
        "tensorboardX>=2.6",
        "tensorflow-datasets>=4.9.10",
        "tokenizers>=0.21,<1",  # 1.0 has another API, and cannot train a vocabulary.
        "tqdm>=4.66",
    ],
    extras_require={
        "tpu": ["jax[tpu]", "gcsfs>=2025.5"],
        "gcs": ["gcsfs>=2025.5"],
        "tfds-build": ["tensorflow>=2.20", "apache-beam", "mlcroissant"],  # What `tfds` imports.
        "cuda": ["jax[cuda13]"],
        "cuda12": ["jax[cuda12]"],  # For drivers before 580, and cards before Turing.
        "test": [
            "gcsfs>=2025.5",
            "hypothesis",
            "setuptools>=77",
            "ipykernel",
            "nbclient",
            "openpyxl",
            "pillow-heif",
            "pypng",
            "pytest",
            "pytest-xdist",
            "wandb",
        ],
        "parity": [
            "torch==2.14.1",
            "torchvision==0.29.1",
            "diffusers",
            "scikit-image",
            "timm>=1.0.32,<2",
            "transformers>=5.27,<6",
        ],
        "lint": ["import-linter", "mypy", "ruff"],
    },
)
