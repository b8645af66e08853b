"""Object detection. Those in `__all__` are public."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__, submod_attrs={"predictor": ["BoxPredictor"], "task": ["Detection"]}
)
