"""Makes the repository's `configs/` importable as `vit_jax.configs` in a clone.

A wheel installs that folder as a package of this name, which takes precedence over this file.
"""

from pathlib import Path

__path__ = [str(Path(__file__).resolve().parent.parent / "configs")]
