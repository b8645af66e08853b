"""Object detection. `init` or `model.name` picks the detector.

A paper's recipe needs `dataset`, and an ImageNet classifier in `init`. Its result is the published
one, on COCO's val2017: none has been rerun here.
"""

from ml_collections import ConfigDict

from vit_jax.core.errors import check_choice
from vit_jax.tasks.detection.panoptic.task import Panoptic
from vit_jax.tasks.detection.task import Detection
from vit_jax.tasks.detection.updetr import CropFinding
from vit_jax.tasks.detection.video.task import Tracking


def own_data() -> ConfigDict:
    """Find the objects of `dataset`, starting from a detector or a classifier in `init`.

    The size of the images and of a new head, the batch and the steps suit the machine.
    """
    config = _own_data(Detection)
    config.mask_lr_scale = None
    return config


def instances() -> ConfigDict:
    """Find the objects of `dataset` and the mask of each, starting from `init`."""
    config = own_data()
    config.update(masks=True, best_metric="mask_ap")
    return config


def panoptic() -> ConfigDict:
    """Give each pixel of `dataset` a class and an object: MaX-DeepLab on the backbone `init`."""
    return _own_data(Panoptic)


def video() -> ConfigDict:
    """Follow the objects of the videos in `dataset`, with VisTR on the backbone `init`."""
    return _own_data(Tracking)


def updetr() -> ConfigDict:
    """Pretrain DETR on the unlabelled images of `dataset`, over the frozen backbone in `init`."""
    config = CropFinding.default_config()
    config.update(batch=None, accum_steps=None, small_head=None, warmup_share=0.05)
    config.update(base_lr=None, weight_decay=1e-4)
    return config


def detr_coco() -> ConfigDict:
    """DETR with ResNet-50 on COCO for 500 epochs, on v3-32.

    Carion et al. (2020). The paper's: 42.0 AP.
    """
    config = _detr("detr_resnet50")
    config.update(batch=64, epochs=500, base_lr=1e-5, decay_at=(0.8,))
    return config


def deformable_detr_coco() -> ConfigDict:
    """Deformable DETR with ResNet-50, refinement and two stages, on COCO for 50 epochs, on v3-32.

    Zhu et al. (2021). The official code's: 46.9 AP; 46.2 without `model.two_stage`, and 44.5
    without `model.refine` too.
    """
    config = _detr("deformable_detr_resnet50")
    config.update(batch=32, epochs=50, base_lr=2e-5, decay_at=(0.8,))
    return config


def updetr_imagenet() -> ConfigDict:
    """UP-DETR with a frozen ResNet-50 on ImageNet's images for 60 epochs, on v3-32.

    Dai et al. (2021). The official code's, from SwAV's weights and after 300 epochs on COCO: 43.1
    AP, against 42.1 without this pretraining.
    """
    config = CropFinding.default_config()
    config.model.update(name="updetr_resnet50", detector_dropout=0.1)
    config.update(train_size=1_281_167, resolution=(600, 600), batch=256, epochs=60, base_lr=1e-4)
    config.update(weight_decay=1e-4, grad_norm_clip=0.1, warmup_share=0.0, accum_steps=None)
    config.update(decay_type="steps", decay_at=(2 / 3,))
    return config


def cascade_rcnn_coco() -> ConfigDict:
    """Cascade Mask R-CNN with Swin-T on COCO for 36 epochs, on v3-8.

    Liu et al. (2021). The paper's: 50.5 AP, and 43.7 for the masks; 46.3 and 40.1 with ResNet-50.
    """
    config = _swin("cascade_rcnn")
    config.masks = True
    return config


def atss_coco() -> ConfigDict:
    """ATSS with Swin-T on COCO for 36 epochs, on v3-8.

    Liu et al. (2021). The paper's: 47.2 AP; 43.5 with ResNet-50.
    """
    return _swin("atss")


def reppoints_coco() -> ConfigDict:
    """RepPoints v2 with Swin-T on COCO for 36 epochs, on v3-8.

    Liu et al. (2021). The paper's, with another neck and other losses: 50.0 AP; 46.5 with
    ResNet-50.
    """
    config = _swin("reppoints")
    config.augment.min_scale = 0.5
    config.resolution = 960, 1333
    return config


def sparse_rcnn_coco() -> ConfigDict:
    """Sparse R-CNN with Swin-T on COCO for 36 epochs, on v3-8.

    Liu et al. (2021). The paper's: 47.9 AP; 44.5 with ResNet-50.
    """
    config = _swin("sparse_rcnn")
    config.model.queries = 300
    config.update(base_lr=2.5e-5, weight_decay=1e-4, grad_norm_clip=1.0)
    return config


def detr_masks_coco() -> ConfigDict:
    """DETR's mask head for 25 epochs on COCO, over the frozen detector in `init`, on v3-32.

    Carion et al. (2020). The paper's, for things and stuff together: 43.4 PQ.
    """
    config = _detr("detr_resnet50")
    config.update(masks=True, batch=32, epochs=25, base_lr=1e-5, decay_at=(0.6,), keep_head=True)
    config.frozen = (
        "backbone",
        "projection",
        "*coder",
        "norm",
        "query_table",
        "box",
        "classifier",
        "no_object",
    )
    config.update(num_classes=91, best_metric="mask_ap")
    return config


def max_deeplab_coco() -> ConfigDict:
    """MaX-DeepLab with ResNet-50 on COCO for 216 epochs, on v3-32.

    Wang et al. (2021). The paper's, with its own backbone and RAdam: 49.0 PQ for the small model.
    """
    config = Panoptic.default_config()
    config.model.name = "max_deeplab_resnet50"
    config.augment.min_scale = 0.5
    config.update(num_classes=133, train_size=118_287, resolution=(640, 640), accum_steps=None)
    config.update(batch=64, total_steps=400_000, warmup_steps=5000, decay_type="polynomial")
    config.update(base_lr=1e-4, head_lr_scale=10.0, weight_decay=1e-4)
    return config


def vistr_youtube_vis() -> ConfigDict:
    """VisTR with ResNet-50 on YouTube-VIS 2019 for 18 passes over its frames, on v3-8.

    Wang et al. (2021). The official code's, from a DETR of width 384 on COCO: 36.2 AP.
    """
    config = Tracking.default_config()
    config.model.update(name="vistr_resnet50", detector_dropout=0.1, remat=True)
    config.update(num_classes=40, train_size=2238, resolution=(300, 540), accum_steps=None)
    config.update(batch=8, total_steps=18 * 61_845 // 8, decay_type="steps", decay_at=(2 / 3,))
    config.update(base_lr=1e-5, head_lr_scale=10.0, weight_decay=1e-4, grad_norm_clip=0.1)
    config.update(warmup_share=0.0, freeze_batch_norm=True)
    return config


def _own_data(task: type[Detection]) -> ConfigDict:
    config = task.default_config()
    config.augment.update(min_scale=0.8, min_crop=0.7, color_jitter=0.2)
    config.update(batch=None, accum_steps=None, small_head=None, warmup_share=0.05)
    config.update(base_lr=None, head_lr_scale=None, class_lr_scale=None, weight_decay=1e-4)
    config.update(frozen=None, freeze_batch_norm=None)
    return config


def _on_coco(model: str) -> ConfigDict:
    config = Detection.default_config()
    config.model.name = model
    config.update(num_classes=80, train_size=118_287, resolution=(800, 1333), masks=False)
    config.update(decay_type="steps", accum_steps=None)
    return config


def _detr(model: str) -> ConfigDict:
    config = _on_coco(model)
    config.model.detector_dropout = 0.1
    config.update(head_lr_scale=10.0, weight_decay=1e-4, grad_norm_clip=0.1, warmup_share=0.0)
    config.update(frozen=("backbone/embedding*", "backbone/*stage_0_*", "backbone/*norm*"))
    config.freeze_batch_norm = True
    return config


def _swin(head: str) -> ConfigDict:
    config = _on_coco(f"{head}_swin_t")
    config.model.drop_path = 0.2
    config.update(batch=16, epochs=36, base_lr=1e-4, weight_decay=0.05, grad_norm_clip=0.0)
    config.update(warmup_steps=500, decay_at=(27 / 36, 33 / 36))
    return config


_PAPERS = detr_coco, deformable_detr_coco, updetr_imagenet, cascade_rcnn_coco, atss_coco
_MORE = reppoints_coco, sparse_rcnn_coco, detr_masks_coco, max_deeplab_coco, vistr_youtube_vis
RECIPES = {
    "": own_data,
    **{x.__name__: x for x in (instances, panoptic, video, updetr, *_PAPERS, *_MORE)},
}


def get_config(recipe: str = "") -> ConfigDict:
    check_choice("recipe", recipe, RECIPES)
    return RECIPES[recipe]().lock()
