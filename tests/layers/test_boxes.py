"""What the detectors share, against SciPy and plain loops."""

import jax
import numpy as np
import numpy_detectors as plain
import pytest
from box_helpers import random_boxes
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

from vit_jax.layers.boxes import geometry, matching
from vit_jax.layers.boxes.sampling import mask_crops
from vit_jax.layers.boxes.suppression import suppress

one_to_one, suppressed = jax.jit(matching.one_to_one), jax.jit(suppress, static_argnums=4)


@given(st.integers(0, 10**6), st.sampled_from([(5, 9), (7, 4)]), st.sampled_from([-20, 0, 20]))
def test_a_match_has_the_least_cost_whichever_slots_are_empty(seed, shape, shift):
    rng = np.random.default_rng(seed)
    cost, real = np.float32(rng.normal(shift, 3, shape)), rng.random(shape[0]) < 0.7
    expected = np.full(shape[1], matching.NONE)
    rows, columns = linear_sum_assignment(cost[real])
    expected[columns] = np.flatnonzero(real)[rows]
    np.testing.assert_array_equal(one_to_one(cost, real), expected)


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_matching_ends_on_costs_that_are_not_finite(fault):
    owners = one_to_one(np.full((5, 9), fault, np.float32), np.ones(5, bool))
    assert sorted(x for x in owners.tolist() if x >= 0) == [0, 1, 2, 3, 4]


@given(st.integers(0, 10**6))
def test_suppression_is_greedy_within_each_group(seed):
    rng = np.random.default_rng(seed)
    boxes, groups = random_boxes(rng, 30, least=25), rng.integers(2, size=30)
    scores, expected = np.float32(rng.random(30) * (rng.random(30) < 0.8)), []
    for n in np.argsort(-scores)[: np.count_nonzero(scores)]:
        if all(
            groups[k] != groups[n] or plain.overlaps(boxes[k], boxes[n])[0] <= 0.4 for k in expected
        ):
            expected.append(n)
    kept, left = suppressed(boxes, scores, groups, 0.4, 30)
    assert kept[left > 0].tolist() == expected


def test_steps_take_a_box_to_its_target():
    boxes, targets = random_boxes(np.random.default_rng(0), 2, 9)
    steps = geometry.steps_between(boxes, targets) / np.array([0.1, 0.1, 0.2, 0.2])
    np.testing.assert_allclose(geometry.moved(boxes, steps, (0.1, 0.2)), targets, atol=1e-4)


@pytest.mark.parametrize(("low", "high", "rescue"), [(0.3, 0.7, True), (0.5, 0.5, False)])
def test_assignment_by_overlap(low, high, rescue):
    rng = np.random.default_rng(0)
    boxes, objects = random_boxes(rng, 300, least=20), random_boxes(rng, 5, least=20)
    found = matching.by_overlap(boxes, objects, np.arange(5) < 4, low, high, rescue=rescue)
    assert found.tolist() == plain.by_overlap(boxes, objects[:4], low, high, rescue)
    assert {*found.tolist()} >= {-1, 0, 1}


@pytest.mark.parametrize(
    ("given", "taken"),
    [((9, 30), (4, 12)), ((2, 30), (2, 14)), ((9, 3), (4, 3)), ((0, 30), (0, 16))],
)
def test_a_sample_is_balanced_and_has_its_objects_first(given, taken):
    owners = np.random.default_rng(0).permutation(np.repeat([3, -1, -2], [*given, 50 - sum(given)]))
    places, found = matching.balanced_sample(jax.numpy.array(owners), 16, 0.25, jax.random.key(0))
    assert found.tolist() == np.repeat([3, -1, -2], [*taken, 16 - sum(taken)]).tolist()
    assert len({*places.tolist()}) == 16 and (owners[places] == found)[: sum(taken)].all()


def test_a_mask_is_cropped_where_its_frame_is():
    mask, frame = np.zeros((1, 8, 8)), np.float32([[10, 20, 26, 28]])
    mask[0, :4, 4:] = 1  # The frame's top right quarter.
    expected = np.zeros((8, 8))
    expected[2:4, 4:6] = 1
    found = mask_crops(mask, frame, np.float32([[2, 16, 34, 32]]), (8, 8))
    np.testing.assert_allclose(found[0], expected, atol=1e-6)
