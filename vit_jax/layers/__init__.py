"""The layers that every model is built from. Those in `__all__` are public."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs=dict(
        attention=["Attention", "attend"],
        block=["Block", "Visibility"],
        embeddings=["LearnedPositions", "PatchEmbedding"],
        encoder=["Encoder"],
        mlp=["Mlp"],
        roles=["Roles"],
    ),
)
