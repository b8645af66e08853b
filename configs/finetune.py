"""Fine-tune every weight of `init` on `dataset`, at `resolution`.

Google's recipe of SGD with momentum, cosine decay and clipping. The batch, the steps, the rate and
the accumulation are derived from the size of the data and of the machine.
"""

from ml_collections import ConfigDict

from vit_jax.tasks.classification import classification_config


def get_config() -> ConfigDict:
    config = classification_config()
    config.augment.update(min_crop_area=0.5, flip=True)
    config.optimizer = "sgd"
    config.batch = None
    config.accum_steps = None
    config.base_lr = None
    config.head_lr_scale = 10.0
    config.warmup_share = 0.05
    return config.lock()
