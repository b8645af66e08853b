"""Losses and scores of segments, tracks, poses and events as their papers state them: in loops."""

import collections
import math

import numpy as np
from numpy_detectors import entropy, overlaps
from scipy.optimize import linear_sum_assignment
from scipy.special import softmax


def panoptic_counts(truth, true_segments, found, found_segments):
    """By class: matches, IoUs, false alarms, misses. A segment's id gives (class, is a crowd)."""
    counts, taken, crowds = collections.defaultdict(lambda: np.zeros(4)), set(), {}
    for a, (label, is_crowd) in true_segments.items():
        if is_crowd:
            crowds[label] = a
            continue
        for b in (b for b, other in found_segments.items() if other == label):
            union = ((truth == a) | ((found == b) & (truth != 0))).sum()
            if (iou := ((truth == a) & (found == b)).sum() / union) > 0.5:
                counts[label] += 1, iou, 0, 0
                taken.add(b)
                break
        else:
            counts[label][3] += 1
    for b, label in found_segments.items():
        if b not in taken and np.isin(truth[found == b], [0, crowds.get(label, 0)]).mean() <= 0.5:
            counts[label][2] += 1
    return counts


def max_deeplab(classes, masks, semantic, features, ids, labels):
    """`ids` [P] has each pixel's segment, or -1."""
    chances, kept = softmax(classes, -1), ids >= 0
    masks, semantic, features, ids = (
        softmax(masks, -1)[kept],
        semantic[kept],
        features[kept],
        ids[kept],
    )
    segments, slots = sorted({*ids}), range(len(classes))
    dice = {
        (g, q): 2 * masks[ids == g, q].sum() / ((ids == g).sum() + masks[:, q].sum())
        for g in segments
        for q in slots
    }
    likeness = [[chances[q, labels[g]] * dice[g, q] for q in slots] for g in segments]
    slot = dict(zip(segments, linear_sum_assignment(likeness, maximize=True)[1], strict=True))
    found = sum(
        chances[q, labels[g]] * (1 - dice[g, q]) - dice[g, q] * math.log(chances[q, labels[g]])
        for g, q in slot.items()
    )
    empty = -sum(math.log(chances[q, -1]) for q in slots if q not in slot.values())
    features = features / np.linalg.norm(features, axis=1, keepdims=True)
    means = [x / np.linalg.norm(x) for x in (features[ids == g].sum(0) for g in segments)]
    return dict(
        quality_loss=3 * (0.75 * found + 0.25 * empty) / len(slots),
        mask_id_loss=-0.3
        * np.mean([math.log(x[slot[g]]) for x, g in zip(masks, ids, strict=True)]),
        semantic_loss=-np.mean(
            [math.log(softmax(x)[labels[g]]) for x, g in zip(semantic, ids, strict=True)]
        ),
        instance_loss=-np.mean(
            [
                math.log(softmax(np.dot(means, x) / 0.3)[segments.index(g)])
                for x, g in zip(features, ids, strict=True)
            ]
        ),
    )


def _centred(box):
    return np.array(
        [(box[0] + box[2]) / 2, (box[1] + box[3]) / 2, box[2] - box[0], box[3] - box[1]]
    )


def vistr(logits, boxes, labels, wanted):
    """For one clip and one layer: each track's row of queries, and the sums of the three losses."""
    chances, (frames, queries) = softmax(logits, -1), logits.shape[:2]
    shown = {g: np.flatnonzero(x >= 0) for g, x in enumerate(labels.T) if (x >= 0).any()}

    def cost(t, g, q):
        apart = np.abs(_centred(boxes[t, q]) - _centred(wanted[t, g])).mean()
        return 5 * apart - 2 * overlaps(boxes[t, q], wanted[t, g])[0] - chances[t, q, labels[t, g]]

    costs = [
        [np.mean([cost(t, g, q) for t in own]) for q in range(queries)] for g, own in shown.items()
    ]
    rows = dict(zip(shown, linear_sum_assignment(costs)[1], strict=True))
    owners, sums = {(t, q): g for g, q in rows.items() for t in shown[g]}, np.zeros(3)
    for t, q in np.ndindex(frames, queries):
        if (g := owners.get((t, q))) is None:
            sums[0] -= 0.1 * math.log(chances[t, q, -1])
            continue
        apart = np.abs(_centred(boxes[t, q]) - _centred(wanted[t, g])).sum()
        sums += (
            -math.log(chances[t, q, labels[t, g]]),
            5 * apart,
            2 - 2 * overlaps(boxes[t, q], wanted[t, g])[1],
        )
    return rows, sums


def metro(found, wanted, chosen, unit):
    def squared(first, second):
        return np.mean([(a - b) ** 2 for a, b in zip(first.ravel(), second.ravel(), strict=True)])

    joints = [(found[x] - found[x][0]) / unit for x in ("joints", "mesh_joints")]
    meshes = (found["vertices"], wanted["vertices"]), (found["coarse"], wanted["vertices"][chosen])
    return dict(
        joint_loss=sum(squared(x, wanted["joints"] / unit) for x in joints),
        pixel_loss=sum(squared(found[x], wanted["pixels"]) for x in ("pixels", "mesh_pixels")),
        vertex_loss=sum(0.5 * np.abs(a - b).mean() / unit for a, b in meshes),
    )


def smooth_l1(errors, below):
    return np.mean([x**2 / 2 / below if abs(x) < below else abs(x) - below / 2 for x in errors])


def proposals(anchors, logits, steps, events):
    """The loss of the scores, and that of the offsets."""

    def iou(a, b):
        return overlaps([a[0], 0, a[1], 1], [b[0], 0, b[1], 1])[0]

    table = np.array([[iou(anchor, event) for event in events] for anchor in anchors])
    positives, negatives, offsets = [], [], []
    for row, anchor, logit, step in zip(table, anchors, logits, steps, strict=True):
        is_best = (row >= table.max(0) - 1e-6) & (row >= 0.3)
        if row.max() < 0.3:
            negatives.append(entropy(logit, 0))
        elif row.max() >= 0.7 or is_best.any():
            event, length = (
                events[(row * is_best if is_best.any() else row).argmax()],
                anchor[1] - anchor[0],
            )
            wanted = (
                (event.mean() - anchor.mean()) / length,
                math.log((event[1] - event[0]) / length),
            )
            positives.append(entropy(logit, 1))
            offsets.append(smooth_l1(step - wanted, 1))
    return (np.mean(positives) + np.mean(negatives)) / 2, 10 * np.mean(offsets)
