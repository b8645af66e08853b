"""Joints and meshes in 3D.

The paper's recipe needs `dataset`, `template`, and an ImageNet classifier in `init`. Its result is
the published one, and has not been rerun here.
"""

from ml_collections import ConfigDict

from vit_jax.core.errors import check_choice
from vit_jax.tasks.pose.task import PoseFromKeypoints, PoseFromPhotos, PoseFromPoints, PoseTask


def own_data() -> ConfigDict:
    """Find the joints in the photos of `dataset`, with METRO on the backbone `init`.

    With `template`, it finds the mesh too.
    """
    config = _own_data(PoseFromPhotos)
    config.small_head = None
    return config


def points() -> ConfigDict:
    """Find the joints in the point clouds of `dataset`, with Hand-Transformer."""
    config = _own_data(PoseFromPoints)
    config.model.name = "hand_transformer"
    return config


def keypoints() -> ConfigDict:
    """Lift the 2D keypoints of `dataset`, of a hand and perhaps its object, to 3D with HOT-Net."""
    config = _own_data(PoseFromKeypoints)
    config.model.name = "hot_net"
    return config


def metro_freihand() -> ConfigDict:
    """METRO with ResNet-50 on FreiHAND for 200 epochs, on v3-8.

    Lin et al. (2021). The paper's, with HRNet-W64: 6.8 mm for the joints after alignment.
    """
    config = PoseFromPhotos.default_config()
    config.model.update(name="metro_resnet50", vertices=778)
    config.augment.update(rotation=90.0, scale=0.25, shift=0.0, color_jitter=0.4)
    config.update(train_size=130_240, resolution=224, batch=256, epochs=200, accum_steps=None)
    config.update(base_lr=1e-4, warmup_share=0.0, decay_type="steps", decay_at=(0.5,))
    return config


def _own_data(task: type[PoseTask]) -> ConfigDict:
    config = task.default_config()
    config.update(batch=None, accum_steps=None, base_lr=None, warmup_share=0.05, weight_decay=0.01)
    return config


RECIPES = {"": own_data, **{x.__name__: x for x in (points, keypoints, metro_freihand)}}


def get_config(recipe: str = "") -> ConfigDict:
    check_choice("recipe", recipe, RECIPES)
    return RECIPES[recipe]().lock()
