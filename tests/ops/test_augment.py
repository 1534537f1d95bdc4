import numpy as np
import pytest
import torch

import gpu_prep as gp
from gpu_prep.core.arrays import to_numpy
from tests.support import sample_oracle as oracle
from tests.support.backends import assert_same
from tests.support.clouds import make_points
from tests.support.scenes import (
    make_cloud_around,
    make_random_boxes,
    make_random_matrix,
    property_test,
)

BOX, INF = [[0, 0, 0, 2, 2, 2, 0]], np.inf


def get_permutation(size, seed):
    numbered = np.arange(size, dtype=np.float32)[:, None].repeat(4, 1)
    return gp.augment(numbered, seed=seed)[:, 3].astype(int)


def test_the_steps_come_in_order(backend):
    shift = np.float32([[1, 0, 0, 10], [0, 1, 0, 0], [0, 0, 1, 0]])
    steps = shift, BOX, make_points(0.25, 7), 0.0, (10, -INF, -INF, 13, INF, INF)
    cloud = backend.augment(make_points(0.5, 3, 2, -2, 3.01, np.nan), *steps)
    assert cloud[:, [0, 3]].tolist() == [[10.25, 0], [13, 1], [12, 2]]


@property_test
def test_equals_the_oracle(backend, seed):
    rng = np.random.default_rng(seed)

    def maybe(value):
        return value if rng.random() < 0.7 else None

    samples, z = [], rng.choice(["centre", "bottom"])
    for size in rng.permutation([rng.choice([0, 1, 5]), rng.choice([256, 300, 1100])]):
        boxes, limits = make_random_boxes(rng, 3), (-6, -INF, rng.normal(-4), 5, 7.1, INF)
        paste = make_cloud_around(rng, boxes, rng.choice([0, 9]))
        steps = maybe(make_random_matrix(rng)), maybe(boxes), maybe(paste), 0.01, maybe(limits)
        samples.append(
            (make_cloud_around(rng, boxes, size, 0.01), *steps, maybe(rng.integers(2**63)))
        )
    arguments = map(list, zip(*samples, strict=True))
    outputs = backend.augment(*arguments, z, padded=True, return_index=True)
    for cloud, kept, index, (*steps, sample_seed) in zip(*outputs, samples, strict=True):
        expected = oracle.augment(*steps, z)[get_permutation(kept, sample_seed)]
        assert_same(cloud[:kept], expected)
        assert_same(gp.augment(*steps, sample_seed, z), expected)
        sources = np.vstack([steps[0], *([] if steps[3] is None else [steps[3]])])
        index = to_numpy(index)
        assert_same(oracle.augment(sources[index[:kept]], steps[1], *[None] * 4), expected)
        assert len(set(index[:kept])) == kept and (index[kept:] == -1).all()
        dropped = len(steps[0]) + (0 if steps[3] is None else len(steps[3])) - kept
        assert_same(cloud[kept:], np.full((dropped, 4), np.nan, np.float32))


@pytest.mark.parametrize("size", [0, 1, 2, 16, 17, 1024, 1025, 4097, 300_000])
def test_the_shuffle_loses_no_point(size):
    assert np.array_equal(np.sort(get_permutation(size, size)), np.arange(size))


def test_a_seed_keeps_its_order():
    assert get_permutation(8, 2**40 + 3).tolist() == [5, 7, 0, 2, 1, 6, 3, 4]


def test_the_shuffle_is_even():
    """Chi-squared, over its degrees of freedom, is near 1 for a fair shuffle."""

    def compute_chi_squared(counts):
        return ((counts - counts.mean()) ** 2).sum() / counts.mean() / (counts.size - 1)

    shuffled = gp.augment([make_points(0, 1, 2, 3)] * 2400, seed=list(range(2400)))
    counts = np.unique(np.stack(shuffled)[:, :, 3], axis=0, return_counts=True)[1]
    assert len(counts) == 24 and compute_chi_squared(counts) < 2
    first, second = get_permutation(100_000, 0), get_permutation(100_000, 1)
    for pair in ((np.arange(100_000), first), (first[1:], first[:-1]), (first, second)):
        assert 0.8 < compute_chi_squared(np.histogram2d(*pair, 32)[0]) < 1.2


@pytest.mark.parametrize("make_seed", [lambda n: n + 2**40, lambda n: (n, n + 7)])
def test_a_new_seed_or_size_compiles_nothing(make_seed):
    graphs = []
    torch.compiler.reset()

    @torch.compile(fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(1) or graph)
    def step(points, seed):
        return gp.augment(points, seed=seed, padded=True)[0]

    for size in (9, 10, 1000):
        points = torch.rand(size, 4)
        assert_same(step(points, make_seed(size)), gp.augment(points, seed=make_seed(size)))
    assert len(graphs) == 1


def test_a_drawn_matrix_is_seeded_and_within_its_limits():
    assert_same(gp.random_matrix((3, 4)), gp.random_matrix(np.random.default_rng([3, 4])))
    fixed = gp.random_matrix(0, flip_x=1, flip_y=0, turn=(np.pi / 2,) * 2, scale=(2, 2))
    assert fixed.round(6).tolist() == [[0, -2, 0, 0], [-2, 0, 0, 0], [0, 0, 2, 0], [0, 0, 0, 1]]
    drawn = np.stack([gp.random_matrix(seed, shift=(0, 1, 2)) for seed in range(400)])
    angles, scales = np.arctan2(drawn[:, 1, 0], drawn[:, 0, 0]), drawn[:, 2, 2]
    assert 0.4 < (np.linalg.det(drawn) < 0).mean() < 0.6
    limits = angles.min(), angles.max(), scales.min(), scales.max()
    assert limits == pytest.approx((-np.pi / 4, np.pi / 4, 0.95, 1.05), abs=0.02)
    assert drawn[:, :3, 3].std(0) == pytest.approx((0, 1, 2), rel=0.15)


@pytest.mark.parametrize(
    ("op", "settings", "message"),
    [
        (gp.augment, {"matrix": np.eye(2)}, "matrix must have shape"),
        (gp.augment, {"matrix": np.full((4, 4), INF)}, "not finite"),
        (gp.augment, {"matrix": gp.random_matrix(0, shift=1).T}, "transposed"),
        (gp.augment, {"matrix": [[1, 0, 0], [0, 1], [0, 0, 1]]}, "one length"),
        (gp.augment, {"matrix": [[1, 0, 5], [0, 1, 2], [0, 0, 1]]}, "homogeneous 2-D"),
        (gp.augment, {"vectors": (3, 4)}, "pairs or triples"),
        (gp.augment, {"vectors": [(2, 3)]}, "between 3"),
        (gp.augment, {"vectors": [(3, 4)]}, "distinct columns below 4"),
        (gp.augment, {"vectors": [(3, 3)]}, "distinct columns below 4"),
        (gp.augment, {"seed": (1, -1)}, "seed must be between"),
        (gp.augment, {"seed": ()}, "length of seed"),
        (gp.augment, {"matrix": "flip"}, "real numbers"),
        (gp.augment, {"paste": np.ones((2, 5))}, r"paste must have shape \[rows, 4\]"),
        (
            gp.augment,
            {"paste": [make_points(0), make_points(1, 2)]},
            "paste is given for 2 samples",
        ),
        (gp.augment, {"keep_range": (0, 0, 4, 4)}, "6 entries"),
        (gp.augment, {"keep_range": (0, 4, -4, 4, -3, 1)}, "lowest values and then"),
        (gp.augment, {"keep_range": (0, 0, 0, 4, 4, np.nan)}, "must hold numbers"),
        (gp.augment, {"seed": -1}, "seed must be between"),
        (gp.augment, {"seed": np.uint64([2**63])}, "seed must be between"),
        (gp.augment, {"seed": 0.5}, "whole number"),
        (gp.augment, {"seed": True}, "whole number"),
        (gp.random_matrix, {"seed": None}, "whole number"),
        (gp.random_matrix, {"turn": 45}, "radians"),
        (gp.random_matrix, {"turn": -0.1}, "negative"),
        (gp.random_matrix, {"flip_x": 2}, "from 0 to 1"),
        (gp.random_matrix, {"scale": (1.1, 0.9)}, "least factor first"),
        (gp.random_matrix, {"shift": -1}, "negative"),
    ],
)
def test_refusals(op, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        op(**({"points": make_points(0)} if op is gp.augment else {"seed": 0}) | settings)


def test_vectors_are_rotated_and_not_translated(backend):
    rng = np.random.default_rng(0)
    cloud, vectors = rng.normal(0, 4, (300, 10)).astype("f4"), [(4, 3), (6, 9, 8)]
    cloud[::50, 4], matrix = np.inf, rng.normal(0, 1, (3, 4)).astype("f4")
    actual = backend.augment([cloud, cloud], [matrix, None], seed=[5, None], vectors=vectors)
    expected = oracle.rotate_vectors(gp.augment(cloud, matrix, seed=5), matrix, vectors)
    assert_same(actual[0], expected)
    assert_same(actual[1], cloud)


def test_a_seed_of_several_words(backend):
    cloud = make_points(*range(50))
    shuffled = backend.augment(cloud, seed=(3, 117))
    assert_same(shuffled, gp.augment(cloud, seed=np.array([3, 117])))
    assert_same(shuffled, gp.augment([cloud] * 3, seed=(3, 117))[2])
    assert_same(shuffled, gp.augment([cloud] * 2, seed=[(3, 116), (3, 117)])[1])
    seeds = (3, 117), (117, 3), (4, 117), (3, 118), (3, 117, 0), 3
    assert len({gp.augment(cloud, seed=seed).tobytes() for seed in seeds}) == len(seeds)
