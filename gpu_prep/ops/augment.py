"""Augment point clouds, and draw a random transform for them."""

import hashlib
import itertools
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, overload

import numpy as np

from gpu_prep.core import checks
from gpu_prep.core.arrays import Array, ArrayLike, ArraySpec, ArrayT, get_device, to_numpy
from gpu_prep.core.sample_specs import UNBOUNDED, AugmentationBatch, AugmentationSpec
from gpu_prep.ops import batches, samples
from gpu_prep.ops.backend import BackendContext
from gpu_prep.ops.boxes import Margin
from gpu_prep.ops.clouds import check_sizes
from gpu_prep.ops.matrices import pack_matrices
from gpu_prep.ops.operator import create_dynamic_size, define_operator, is_tracing
from gpu_prep.ops.samples import PerSample

Seed = int | Sequence[int | Sequence[int] | None] | ArrayLike

MAX_SEED = 2**63 - 1
MAX_SEED_WORDS = 64


@dataclass(frozen=True, eq=False)
class Augmentation:
    """One sample's arguments to `augment`, for `VoxelCollate` or `VoxelLoader` to apply.

    Put it anywhere at the top level of a dict or tuple sample. The batch has the samples' matrices
    in that entry, as float32 [B,4,4]. It transforms only the points: use `augment_boxes` for boxes.
    """

    matrix: PerSample | None = None
    remove: PerSample | None = None
    paste: PerSample | None = None
    margin: float = 0.0
    keep_range: PerSample | None = None
    seed: Seed | None = None
    z: str = "centre"
    vectors: Sequence[Sequence[int]] | None = None


@overload
def augment(
    points: ArrayT,
    matrix: PerSample | None = ...,
    remove: PerSample | None = ...,
    paste: PerSample | None = ...,
    margin: Margin = ...,
    keep_range: PerSample | None = ...,
    seed: Seed | None = ...,
    z: str = ...,
    backend: str | None = ...,
    *,
    vectors: Sequence[Sequence[int]] | None = ...,
    return_index: Literal[False] = ...,
    padded: Literal[False] = ...,
    check: bool = ...,
) -> ArrayT: ...
@overload
def augment(
    points: Sequence[ArrayT],
    matrix: PerSample | None = ...,
    remove: PerSample | None = ...,
    paste: PerSample | None = ...,
    margin: Margin = ...,
    keep_range: PerSample | None = ...,
    seed: Seed | None = ...,
    z: str = ...,
    backend: str | None = ...,
    *,
    vectors: Sequence[Sequence[int]] | None = ...,
    return_index: Literal[False] = ...,
    padded: Literal[False] = ...,
    check: bool = ...,
) -> list[ArrayT]: ...
@overload
def augment(
    points: ArrayT,
    matrix: PerSample | None = ...,
    remove: PerSample | None = ...,
    paste: PerSample | None = ...,
    margin: Margin = ...,
    keep_range: PerSample | None = ...,
    seed: Seed | None = ...,
    z: str = ...,
    backend: str | None = ...,
    *,
    vectors: Sequence[Sequence[int]] | None = ...,
    return_index: bool = ...,
    padded: bool = ...,
    check: bool = ...,
) -> tuple[ArrayT, ...]: ...
@overload
def augment(
    points: Sequence[ArrayT],
    matrix: PerSample | None = ...,
    remove: PerSample | None = ...,
    paste: PerSample | None = ...,
    margin: Margin = ...,
    keep_range: PerSample | None = ...,
    seed: Seed | None = ...,
    z: str = ...,
    backend: str | None = ...,
    *,
    vectors: Sequence[Sequence[int]] | None = ...,
    return_index: bool = ...,
    padded: bool = ...,
    check: bool = ...,
) -> tuple[ArrayT | list[ArrayT], ...]: ...
def augment(
    points: ArrayT | Sequence[ArrayT],
    matrix: PerSample | None = None,
    remove: PerSample | None = None,
    paste: PerSample | None = None,
    margin: Margin = 0.0,
    keep_range: PerSample | None = None,
    seed: Seed | None = None,
    z: str = "centre",
    backend: str | None = None,
    *,
    vectors: Sequence[Sequence[int]] | None = None,
    return_index: bool = False,
    padded: bool = False,
    check: bool = True,
) -> ArrayT | list[ArrayT] | tuple[ArrayT | list[ArrayT], ...]:
    """Remove and paste points, transform, crop and shuffle: in that order, each only if requested.

    In a batch, each argument from `matrix` to `seed` is given once for all clouds, or once for
    each, where None skips the step. They may be on the host while the points are on a GPU.

    Args:
        points: one [N,F] cloud with x, y, z first, a list of them, or a [B,N,F] array.
        matrix: [4,4], [3,4] or [3,3], applied to x, y and z. It is the plan's `lidar_aug_matrix`.
        remove: [M,7] or wider: boxes whose points are dropped, as in `points_in_boxes`.
        paste: [P,F]: points to put in front of the rest. `remove` does not apply to them.
        margin: metres added at the four sides of each box in `remove`.
        keep_range: the lowest x, y, z and the highest to keep after the transform. They may be
            infinite.
        seed: selects the shuffle. It is an integer from 0 to 2**63 - 1, or a tuple of them such as
            (epoch, index). A sequence as long as the batch has a seed for each cloud.
        z: "centre" or "bottom": the point that a box's z refers to.
        backend: "cpu" or "triton". By default, the one for the points' device.
        vectors: pairs or triples of columns, such as [(3, 4)] for a radar's velocity. They are
            multiplied by the matrix's 3x3 block, and not translated.
        return_index: also return each output point's index in the points followed by `paste`.
        padded: end each cloud with a row of NaN for each dropped point. Its size is then known
            beforehand, so the call does not synchronize; otherwise it does, once.
        check: validate the values of arrays that are on a GPU too. That synchronizes, so it is
            skipped under graph capture.

    Returns:
        float32 [K,F], or a list of them for a batch. `padded` adds each K as int32 [B], for
        `point_count`. `return_index` then adds int32 [K] for each cloud, -1 in the padding.
    """
    clouds, is_batch = batches.split_batch("points", points), batches.is_batch(points)
    batch_size = len(clouds)
    is_one_seed = not is_batch or (isinstance(seed, tuple) and len(seed) != batch_size)
    seeds = batches.broadcast_to_samples("seed", seed, batch_size, int(is_one_seed))
    margins = batches.broadcast_to_samples("margin", margin, batch_size, 0)
    ranges = batches.broadcast_to_samples("keep_range", keep_range, batch_size, 1)
    limits: list[float] = []
    for values in ranges:
        limits += UNBOUNDED if values is None else checks.validate_sequence("keep_range", values, 6)
    if traced := is_tracing():
        margins, limits = [float(value) for value in margins], [float(value) for value in limits]
        seeds = [_stack_words(s) if isinstance(s, (list, tuple)) else s for s in seeds]
    outputs = _augment(
        backend,
        clouds=clouds,
        matrices=batches.broadcast_to_samples("matrix", matrix, batch_size, 2),
        removes=batches.broadcast_to_samples("remove", remove, batch_size, 2),
        pastes=batches.broadcast_to_samples("paste", paste, batch_size, 2),
        margins=margins,
        keep_ranges=limits,
        crops=[values is not None for values in ranges],
        seeds=seeds,
        z=z,
        vectors=samples.flatten_vectors(vectors),
        return_index=bool(return_index),
        padded=bool(padded),
        check=bool(check),
        copy_outputs=traced,
    )
    results = [outputs[:batch_size] if is_batch else outputs[0]]
    if padded:
        results.append(outputs[batch_size])
    if return_index:
        results.append(outputs[batch_size + 1 :] if is_batch else outputs[-1])
    return tuple(results) if len(results) > 1 else results[0]


def _stack_words(seed: Sequence[Any]) -> Array:
    """In a traced call, so that a new seed does not recompile."""
    torch = sys.modules["torch"]
    return torch.stack([w if isinstance(w, torch.Tensor) else torch.tensor(w) for w in seed])


def _infer_outputs(
    clouds: list[Array], pastes: list[Array | None], return_index: bool, padded: bool
) -> list[ArraySpec]:
    sizes = [
        cloud.shape[0] + (0 if paste is None else paste.shape[0])
        if padded
        else create_dynamic_size()
        for cloud, paste in zip(clouds, pastes, strict=True)
    ]
    specs = [ArraySpec((size, clouds[0].shape[-1]), "float32") for size in sizes]
    specs.append(ArraySpec((len(clouds),), "int32"))
    return specs + [ArraySpec((size,), "int32") for size in sizes if return_index]


@define_operator(_infer_outputs, inputs=["clouds"])
def _augment(
    ctx: BackendContext,
    clouds: list[Array],
    matrices: list[Array | None],
    removes: list[Array | None],
    pastes: list[Array | None],
    margins: Sequence[float],
    keep_ranges: Sequence[float],
    crops: Sequence[bool],
    seeds: list[Array | None],
    z: str,
    vectors: Sequence[int],
    return_index: bool,
    padded: bool,
    check: bool,
    copy_outputs: bool,
) -> list[Array]:
    """The outputs of a custom op must not share memory, which `copy_outputs` ensures."""
    if not padded and ctx.is_capturing():
        raise ValueError("under graph capture, augment needs padded=True, got padded=False")
    # Kernels reach pasted points by an offset from the cloud, which a replay would not update.
    if padded and len(clouds) == 1 and pastes[0] is None:
        options = z, return_index, margins[0], crops[0], *keep_ranges, *vectors
        arrays = matrices[0], removes[0], seeds[0]
        return list(
            samples.run_unchecked_cached(ctx, _augment_one_cloud, clouds, options, check, arrays)
        )
    ranges = [keep_ranges[6 * b : 6 * b + 6] if crop else None for b, crop in enumerate(crops)]
    columns: Any = matrices, removes, pastes, margins, ranges, seeds, [z] * len(clouds)
    augmentations = list(map(Augmentation, *columns))
    packed = pack_augmentations(ctx, clouds, augmentations, vectors, check)
    outputs = apply_augmentations(ctx, *packed, padded, return_index)
    if copy_outputs and len(clouds) > 1:
        return [a.copy() if isinstance(a, np.ndarray) else a.clone() for a in outputs]
    return outputs


def _augment_one_cloud(
    ctx: BackendContext, clouds: list[Array], options: tuple[Any, ...], check: bool, *arrays: Any
) -> list[Array]:
    """Augment one cloud with `padded=True` and no `paste`, whose launches can be replayed."""
    (z, return_index, margin, crop), (matrix, remove, seed) = options[:4], arrays
    keep_range = options[4:10] if crop else None
    augmentation = Augmentation(matrix, remove, None, margin, keep_range, seed, z)
    packed = pack_augmentations(ctx, clouds, [augmentation], options[10:], check)
    return apply_augmentations(ctx, *packed, padded=True, return_index=return_index)


def pack_augmentations(
    ctx: BackendContext,
    clouds: list[Array],
    augmentations: Sequence[Augmentation],
    flat_vectors: Sequence[int],
    check: bool,
) -> tuple[list[Array], list[Array] | None, AugmentationBatch]:
    """Validate and convert the clouds, the points to paste, and the other parameters."""
    sizes = samples.validate_clouds("points", clouds)
    pastes = _convert_pastes(ctx, clouds, sizes, [a.paste for a in augmentations], check)
    boxes, offsets = samples.pack_boxes(ctx, "remove", [a.remove for a in augmentations], check)
    specs = [
        AugmentationSpec(
            first_box=offsets[b],
            end_box=offsets[b + 1],
            z_is_bottom=samples.is_z_bottom(a.z),
            transform=a.matrix is not None,
            crop=a.keep_range is not None,
            shuffle=a.seed is not None,
            margin=samples.validate_margin(a.margin),
            keep_range=UNBOUNDED
            if a.keep_range is None
            else samples.validate_range("keep_range", a.keep_range, 6),
        )
        for b, a in enumerate(augmentations)
    ]
    if any(spec.transform for spec in specs):
        matrices = pack_matrices(ctx, [a.matrix for a in augmentations], check)
    else:
        matrices = ctx.allocate((4 * len(clouds), 4), "float32")
    if any(spec.shuffle for spec in specs):
        parts = [_convert_seed(ctx, a.seed) for a in augmentations]
        seeds = ctx.copy_to_device("seed", samples.concatenate(ctx, "seed", parts))
    else:
        seeds = ctx.allocate((len(clouds),), "int64")
    vectors = samples.unflatten_vectors(flat_vectors, clouds[0].shape[1])
    clouds = [samples.to_float32(ctx, "points", cloud, check) for cloud in clouds]
    return clouds, pastes, AugmentationBatch(tuple(specs), boxes, matrices, seeds, vectors)


def apply_augmentations(
    ctx: BackendContext,
    clouds: list[Array],
    pastes: list[Array] | None,
    batch: AugmentationBatch,
    padded: bool,
    return_index: bool,
) -> list[Array]:
    """Return each cloud, their sizes as int32 [B], and with `return_index` each cloud's indices."""
    sizes = [c.shape[0] + (pastes[b].shape[0] if pastes else 0) for b, c in enumerate(clouds)]
    result = ctx.allocate((sum(sizes), clouds[0].shape[1]), "float32")
    count = ctx.allocate((len(clouds),), "int32")
    indices = ctx.allocate((sum(sizes),), "int32") if return_index else None
    ctx.get_kernels("augment").augment(clouds, pastes, batch, padded, result, count, indices)
    if padded and len(clouds) == 1:
        return [result, count] if indices is None else [result, count, indices]
    lengths = sizes if padded else count.tolist()  # the only synchronization
    starts = itertools.accumulate(sizes[:-1], initial=0)
    slices = [slice(start, start + length) for start, length in zip(starts, lengths, strict=True)]
    outputs = [*(result[rows] for rows in slices), count]
    return outputs if indices is None else outputs + [indices[rows] for rows in slices]


def _convert_seed(ctx: BackendContext, seed: Any) -> Array:
    """Return int64 [1]. Several words are hashed into one on the host."""
    if hasattr(seed, "__dlpack__"):
        seed = samples.to_array("seed", seed, is_integer=True)
        if ctx.device != "cpu" and get_device(seed) != "cpu" and math.prod(seed.shape) == 1:
            seed = samples.convert_parameter(ctx, seed, "int64")
            return seed if seed.ndim == 1 else seed.reshape(1)
        checks.validate_int("the length of seed", math.prod(seed.shape), 1, MAX_SEED_WORDS)
        seed = to_numpy(seed).reshape(-1).tolist()
    words = seed if isinstance(seed, (list, tuple)) else [0 if seed is None else seed]
    checks.validate_int("the length of seed", len(words), 1, MAX_SEED_WORDS)
    words = [checks.validate_int("seed", word, 0, MAX_SEED) for word in words]
    if len(words) > 1:
        digest = hashlib.blake2b(np.array(words, "<i8").tobytes(), digest_size=8).digest()
        words = [int.from_bytes(digest, "little") & MAX_SEED]
    return np.array(words, np.int64)


def _convert_pastes(
    ctx: BackendContext, clouds: list[Array], sizes: list[int], values: Sequence[Any], check: bool
) -> list[Array] | None:
    """Return each sample's points to paste, or None if no sample has any."""
    pastes, column_count = {}, clouds[0].shape[1]
    for b, value in enumerate(values):
        if value is not None and (paste := samples.to_array("paste", value)).shape[:1] != (0,):
            if paste.shape[1:] != (column_count,):
                raise ValueError(
                    f"paste must have shape [rows, {column_count}], as the points do; "
                    f"got {list(paste.shape)}"
                )
            pastes[b] = paste
    if not pastes:
        return None
    check_sizes([size + (pastes[b].shape[0] if b in pastes else 0) for b, size in enumerate(sizes)])
    parts = [
        samples.to_float32(ctx, "paste", samples.to_local_array(ctx, paste), check)
        for paste in pastes.values()
    ]
    pastes = dict(zip(pastes, samples.copy_each_to_device(ctx, "paste", parts), strict=True))
    empty = None if len(pastes) == len(clouds) else ctx.allocate((0, column_count), "float32")
    return [pastes.get(b, empty) for b in range(len(clouds))]


def random_matrix(
    seed: int | Sequence[int] | np.random.Generator,
    *,
    flip_x: float = 0.0,
    flip_y: float = 0.5,
    turn: float | Sequence[float] = math.pi / 4,
    scale: Sequence[float] = (0.95, 1.05),
    shift: float | Sequence[float] = 0.0,
) -> np.ndarray:
    """Draw flips, a rotation about z, a scale and a translation, in that order, as one matrix.

    The defaults are the usual ones for KITTI, whose points lie ahead of the vehicle.

    Args:
        seed: an integer, several such as (epoch, index), or a NumPy generator to draw from.
        flip_x: the probability that x changes its sign.
        flip_y: the probability that y changes its sign.
        turn: the largest rotation either way, or the least and the largest, in radians. It is
            uniform.
        scale: the least and the largest factor. It is uniform.
        shift: the translation's standard deviation in metres, for all axes or for x, y and z. It
            is normal.

    Returns:
        float32 [4,4], for `augment`, `augment_boxes`, `bev_pool_plan` and `depth_maps`.
    """
    if not isinstance(seed, np.random.Generator):
        words = checks.validate_sequence("seed", seed) if np.ndim(seed) else [seed]
        seed = np.random.default_rng(
            [checks.validate_int("seed", word, 0, MAX_SEED) for word in words]
        )
    flips = checks.validate_float("flip_x", flip_x), checks.validate_float("flip_y", flip_y)
    angles = checks.validate_floats("turn", turn if np.ndim(turn) else [turn] * 2, 2)
    angles = angles if np.ndim(turn) else (-angles[0], angles[1])
    scales = checks.validate_floats("scale", scale, 2, positive=True)
    deviations = checks.validate_floats("shift", shift if np.ndim(shift) else [shift] * 3, 3)
    for is_valid, rule, value in (
        (0 <= min(flips) <= max(flips) <= 1, "flip_x and flip_y must be from 0 to 1", flips),
        (angles[0] <= angles[1], "turn must not be negative, or must list the least first", turn),
        (max(map(abs, angles)) <= 6.3, "turn must be in radians, and at most 2 pi", turn),
        (scales[0] <= scales[1], "scale must list the least factor first", scale),
        (min(deviations) >= 0, "shift must not be negative", shift),
    ):
        if not is_valid:
            raise ValueError(f"{rule}, got {value}")
    x, y = np.where(seed.random(2) < flips, -1, 1)
    angle, factor = seed.uniform(angles[0], angles[1]), seed.uniform(scales[0], scales[1])
    cos, sin = factor * math.cos(angle), factor * math.sin(angle)
    matrix = np.diag([1, 1, factor, 1])
    matrix[:2, :2] = [[x * cos, -y * sin], [x * sin, y * cos]]
    matrix[:3, 3] = seed.standard_normal(3) * deviations
    return (matrix + 0.0).astype(np.float32)  # with no negative zeros
