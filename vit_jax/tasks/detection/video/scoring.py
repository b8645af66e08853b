"""YouTube-VIS's average precision and DAVIS's mean IoU, for the tracks of whole videos."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from vit_jax.data.boxes.objects import Tracks
from vit_jax.tasks.common.predictor import Result
from vit_jax.tasks.detection import scoring
from vit_jax.tasks.detection.video.linking import shared_and_joint

THRESHOLD = 0.5


def score(
    truth: Mapping[int, Tracks], found: Mapping[int, Sequence[Result]], names: Sequence[str]
) -> Result:
    """The IoU of two tracks is that of their masks in all frames together."""
    overlaps, means = {}, list[float]()
    for video, tracks in truth.items():
        shape = len(found[video]), len(tracks.labels), len(tracks.frames), 2
        pairs = [
            shared_and_joint(x["masks"], y) for x in found[video] for y in tracks.outlines or ()
        ]
        shared, joint = np.moveaxis(np.reshape(pairs, shape), -1, 0)
        overlaps[video] = shared.sum(-1) / np.maximum(joint.sum(-1), 1)
        by_frame = np.where(joint > 0, shared / np.maximum(joint, 1), 1).mean(-1)
        sure = by_frame[[x["score"] >= THRESHOLD for x in found[video]]][:, ~tracks.ignored]
        matched = sure[linear_sum_assignment(-sure)].tolist()
        means += matched + [0.0] * (sure.shape[1] - len(matched))
    as_objects: Any = {
        video: dict(
            boxes=np.zeros((len(own), 4)),
            labels=np.array([x["index"] for x in own], int),
            scores=np.array([x["score"] for x in own]),
        )
        for video, own in found.items()
    }
    scored = scoring.compare(truth, as_objects, "bbox", overlaps)
    result = {name: x for name, x in scoring.precisions(scored).items() if "_" not in name}
    by_class = scoring.class_precisions(scored, names)
    return result | dict(mean_iou=float(np.mean(means)) if means else np.nan, class_ap=by_class)
