"""The detectors' assignments and losses as their papers state them: loops, for one image."""

import itertools
import math

import numpy as np
from scipy.optimize import brentq, linear_sum_assignment
from scipy.special import expit, log_softmax


def overlaps(a, b):
    """The IoU and the generalised IoU."""
    shared = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared
    hull = (max(a[2], b[2]) - min(a[0], b[0])) * (max(a[3], b[3]) - min(a[1], b[1]))
    return shared / union, shared / union - (hull - union) / hull


def focal(logit, is_true):
    chance = expit(logit if is_true else -logit)
    return -(0.25 if is_true else 0.75) * (1 - chance) ** 2 * math.log(chance)


def focal_sum(logits, wanted, usable):
    """`wanted` has the class of some rows."""
    return sum(focal(x, wanted.get(n) == c) for n in usable for c, x in enumerate(logits[n]))


def entropy(logit, target):
    return -target * math.log(expit(logit)) - (1 - target) * math.log(expit(-logit))


def smooth(errors):
    return sum(4.5 * x**2 if abs(x) < 1 / 9 else abs(x) - 1 / 18 for x in errors)


def middle(box):
    return np.array([box[0] + box[2], box[1] + box[3]]) / 2


def cells(canvas, strides, size):
    """For each cell: its stride, its centre, and whether it is in the image."""
    return [
        (s, np.array([x + s / 2, y + s / 2]), y < size[0] and x < size[1])
        for s in strides
        for y, x in itertools.product(range(0, canvas[0], s), range(0, canvas[1], s))
    ]


def adaptive(boxes, grid, objects):
    """The object of each box that has one."""
    claims = {}
    for g, own in enumerate(objects):
        near = []
        for stride in sorted({cell[0] for cell in grid}):
            level = [n for n, (s, _, usable) in enumerate(grid) if s == stride and usable]
            near += sorted(level, key=lambda n: math.dist(middle(boxes[n]), middle(own)))[:9]
        ious = np.array([overlaps(boxes[n], own)[0] for n in near])
        for n, iou in zip(near, ious, strict=True):
            x, y = middle(boxes[n])
            is_inside = min(x - own[0], y - own[1], own[2] - x, own[3] - y) > 0.01
            if is_inside and iou >= ious.mean() + ious.std(ddof=1):
                claims[n] = max(claims.get(n, (0, 0)), (iou, g))
    return {n: g for n, (_, g) in claims.items()}


def atss(logits, boxes, centred, grid, objects, labels):
    """The three sums, the count of positives, and the sum of their centredness."""
    owners = adaptive([[*(p - 4 * s), *(p + 4 * s)] for s, p, _ in grid], grid, objects)
    usable, sums = [n for n, cell in enumerate(grid) if cell[2]], np.zeros(3)
    for n, g in owners.items():
        (left, top), (right, bottom) = grid[n][1] - objects[g][:2], objects[g][2:] - grid[n][1]
        weight = math.sqrt(
            min(left, right) / max(left, right) * min(top, bottom) / max(top, bottom)
        )
        sums += (
            weight * (1 - overlaps(boxes[n], objects[g])[1]),
            entropy(centred[n], weight),
            weight,
        )
    classes = focal_sum(logits, {n: labels[g] for n, g in owners.items()}, usable)
    return classes, 2 * sums[0], sums[1], len(owners), sums[2]


def sparse(logits, boxes, objects, labels):
    """Of one stage, on boxes from 0 to 1: the sums of the three losses."""

    def costs(n, g):
        logit, apart = logits[n, labels[g]], np.abs(boxes[n] - objects[g]).sum()
        classes = 2 * (focal(logit, True) - focal(logit, False))
        return classes, 5 * apart, 2 * (1 - overlaps(boxes[n], objects[g])[1])

    table = [[sum(costs(n, g)) for g in range(len(objects))] for n in range(len(boxes))]
    pairs = dict(zip(*linear_sum_assignment(np.reshape(table, (len(boxes), -1))), strict=True))
    classes = 2 * focal_sum(logits, {n: labels[g] for n, g in pairs.items()}, range(len(boxes)))
    return classes, *(sum(costs(*pair)[term] for pair in pairs.items()) for term in (1, 2))


def _claim(grid, stride, distance, g, claims):
    level = (n for n, (s, _, usable) in enumerate(grid) if s == stride and usable)
    nearest = min(level, key=lambda n: distance(grid[n][1]))
    claims[nearest] = min(claims.get(nearest, (math.inf,)), (distance(grid[nearest][1]), g))


def reppoints(logits, first, refined, corners, foreground, grid, objects, labels, usual):
    usable, claims = [n for n, cell in enumerate(grid) if cell[2]], {}
    for g, own in enumerate(objects):
        stride = 2 ** np.clip(int(np.log2((sides := own[2:] - own[:2]) / 4).mean()), 3, 7)
        _claim(grid, stride, lambda p, o=own, s=sides: math.hypot(*(p - middle(o)) / s), g, claims)
    start = sum(smooth((first[n] - objects[g]) / (4 * grid[n][0])) for n, (_, g) in claims.items())
    owners = adaptive(first, grid, objects)
    end = sum(smooth((refined[n] - objects[g]) / (4 * grid[n][0])) for n, g in owners.items())
    classes = focal_sum(logits, {n: labels[g] for n, g in owners.items()}, usable)
    heat, shift = np.mean([_corners(corners[:, k], k, grid, objects) for k in range(2)], 0)
    weights = {}
    for (own, label), n in itertools.product(zip(objects, labels, strict=True), usable):
        if (own[:2] <= grid[n][1]).all() and (grid[n][1] <= own[2:]).all():
            weights[n, label] = max(weights.get((n, label), 0), 1 / (own[2:] - own[:2]).prod())
    inside = sum(x * focal(foreground[at], True) for at, x in weights.items())
    others = {*itertools.product(usable, range(foreground.shape[1]))} - weights.keys()
    outside = sum(focal(foreground[at], False) for at in others) / max(len(weights), 1)
    positives = max(len(owners), usual, 1)
    return dict(
        class_loss=classes / positives,
        first_loss=0.5 * start / usual,
        refined_loss=end / positives,
        corner_loss=0.25 * heat / (5 * usual),
        shift_loss=shift / (5 * usual),
        foreground_loss=0.1 * (inside / (sum(weights.values()) or 1) + outside),
    )


def _corners(guesses, k, grid, objects):
    claims, bumps, heat, shift = {}, np.zeros(len(grid)), 0, 0
    for g, own in enumerate(objects):
        place, most = own[2 * k : 2 * k + 2], min(own[2:] - own[:2]) / 2
        for stride in {cell[0] for cell in grid}:
            _claim(grid, stride, lambda p, at=place: math.dist(p, at), g, claims)
        # The least of the three ways in which both corners can move until the IoU is 0.7.
        radius = min(
            brentq(lambda r, o=own, way=way: overlaps(o, o + r * np.array(way))[0] - 0.7, 0, most)
            for way in ([1, 1, -1, -1], [1, 1, 1, 1], [-1, -1, 1, 1])
        )
        for n, far in enumerate(math.dist(cell[1], place) for cell in grid):
            if far < radius:
                bumps[n] = max(bumps[n], math.exp(-(far**2) / 2 / ((2 * radius + 1) / 6) ** 2))
    for n, (stride, point, usable) in enumerate(grid):
        chance = expit(guesses[n, 0])
        if n in claims:
            heat -= (1 - chance) ** 2 * math.log(chance)
            shift += smooth(
                guesses[n, 1:] - (objects[claims[n][1]][2 * k : 2 * k + 2] - point) / stride
            )
        elif usable:
            heat -= (1 - bumps[n]) ** 4 * chance**2 * math.log(1 - chance)
    return heat, shift


def by_overlap(boxes, objects, low, high, rescue):
    """For each box its object, -1 for the background, or -2."""
    table = np.array([[overlaps(box, own)[0] for own in objects] + [0] for box in boxes])
    owners = [int(x.argmax()) if x.max() >= high else -1 if x.max() < low else -2 for x in table]
    tops = np.isclose(table, table.max(0), 0, 1e-6) & (table >= low) & rescue
    return [
        int((x * top).argmax()) if top.any() else g
        for g, x, top in zip(owners, table, tops, strict=True)
    ]


def proposals(guesses, grid, objects):
    """Where there are so few anchors that all are taken."""
    halves = [np.array([ratio**-0.5, ratio**0.5]) * 4 for ratio in (0.5, 1, 2)]
    every = [(np.append(p - s * x, p + s * x), usable) for s, p, usable in grid for x in halves]
    places = [n for n, (_, usable) in enumerate(every) if usable]
    owners, terms = by_overlap([every[n][0] for n in places], objects, 0.3, 0.7, True), []
    for n, g in (pair for pair in zip(places, owners, strict=True) if pair[1] > -2):
        terms.append(entropy(guesses[n, 0], g >= 0))
        if g >= 0:
            anchor, own = every[n][0], objects[g]
            sides = anchor[2:] - anchor[:2]
            steps = *(middle(own) - middle(anchor)) / sides, *np.log((own[2:] - own[:2]) / sides)
            terms[-1] += smooth(guesses[n, 1:] - steps)
    return np.mean(terms)


def cascade_stage(logits, boxes, owners, objects, labels):
    counted = [n for n, g in enumerate(owners) if g > -2]
    wrong = sum(
        -log_softmax(logits[n])[labels[owners[n]] if owners[n] >= 0 else -1] for n in counted
    )
    apart = sum(1 - overlaps(boxes[n], objects[g])[1] for n, g in enumerate(owners) if g >= 0)
    return dict(class_loss=wrong / len(counted), overlap_loss=10 * apart / len(counted))
