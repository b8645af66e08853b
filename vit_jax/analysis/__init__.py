"""Looks inside a loaded model. The names in `__all__` are public.

Each function takes what `vit_jax.load` gives, and returns a `Result`. Where it needs `images`,
those are a data set, a folder of photos, one file, or a list of files, Pillow images or uint8
arrays. Where it needs labelled `examples`, those are a data set, or a list of (image, class index).
`count` of them are drawn from the `split`, the same ones every time.
"""

from vit_jax.analysis.attention import attention_maps
from vit_jax.analysis.cka import cka
from vit_jax.analysis.distance import attention_distance
from vit_jax.analysis.embeddings import patch_filters, position_similarity
from vit_jax.analysis.hessian import hessian_eigenvalue
from vit_jax.analysis.landscape import loss_landscape
from vit_jax.analysis.ntk import ntk_spectrum
from vit_jax.analysis.receptive_field import receptive_fields
from vit_jax.analysis.results import Result
from vit_jax.analysis.robustness import imagenet_c, robustness

__all__ = [
    "Result",
    "attention_distance",
    "attention_maps",
    "cka",
    "hessian_eigenvalue",
    "imagenet_c",
    "loss_landscape",
    "ntk_spectrum",
    "patch_filters",
    "position_similarity",
    "receptive_fields",
    "robustness",
]
