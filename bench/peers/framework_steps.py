"""The detection frameworks' steps around a training sample, in plain NumPy, torch and Numba.

Each does the work of the original, pass for pass, in this project's own words.
`python -m bench.frameworks` compares their results and their times with the frameworks' own code.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from gpu_prep import BevView

OPENPCDET_MARGIN = 0.01  # metres, built into its box test on the CPU


class Draw(NamedTuple):
    """The random choices of one sample, in the order in which OpenPCDet applies them."""

    flip_y: bool = True
    flip_x: bool = False
    turn: float = 0.3
    scale: float = 1.03

    def matrix(self) -> np.ndarray:
        """The same as one float32 [4,4]."""
        cos, sin = math.cos(self.turn), math.sin(self.turn)
        signs = 1 - 2 * self.flip_x, 1 - 2 * self.flip_y, 1
        matrix = np.eye(4)
        matrix[:3, :3] = self.scale * np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]]) * signs
        return matrix.astype(np.float32)


@functools.cache
def test_points_in_box() -> Callable[[np.ndarray, np.ndarray, np.ndarray], None]:
    """A compiled test of every box [M,7] against every point [N,3], into flags [M,N].

    It is kinder than OpenPCDet's C++, which takes the cosine and sine again for each point.
    """

    @numba.njit(nogil=True)
    def test(boxes: Any, points: Any, flags: Any) -> None:
        for b in range(len(boxes)):
            x, y, z, length, width, height, heading = boxes[b]
            cos, sin = np.float32(math.cos(heading)), np.float32(math.sin(heading))
            for i in range(len(points)):
                flags[b, i] = 0
                if abs(points[i, 2] - z) <= height / 2:
                    dx, dy = points[i, 0] - x, points[i, 1] - y
                    along = abs(dx * cos + dy * sin) < length / 2 + OPENPCDET_MARGIN
                    flags[b, i] = along & (abs(dy * cos - dx * sin) < width / 2 + OPENPCDET_MARGIN)

    return test


def compute_box_masks(
    points: np.ndarray, boxes: np.ndarray, dtype: torch.dtype = torch.uint8
) -> Tensor:
    """OpenPCDet's `points_in_boxes_cpu`: [M,N], which it makes int32."""
    flags = torch.zeros(len(boxes), len(points), dtype=dtype)
    xyz = torch.from_numpy(points)[:, :3].contiguous()
    test_points_in_box()(np.ascontiguousarray(boxes[:, :7]), xyz.numpy(), flags.numpy())
    return flags


def clear_and_paste(
    points: np.ndarray, boxes: np.ndarray, paste: np.ndarray, lean: bool = False
) -> np.ndarray:
    """The end of OpenPCDet's `gt_sampling`. `lean` keeps a byte for each flag, as mmdet3d does."""
    if lean:
        return np.concatenate([paste, points[~compute_box_masks(points, boxes).numpy().any(0)]])
    outside = torch.from_numpy(points)[compute_box_masks(points, boxes, torch.int32).sum(0) == 0]
    return np.concatenate([paste, outside.numpy()])


def _rotate_points(rows: np.ndarray, angle: float) -> np.ndarray:
    cos, sin = math.cos(angle), math.sin(angle)
    tensor, turn = torch.from_numpy(rows), torch.tensor([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
    return torch.cat([tensor[:, :3] @ turn, tensor[:, 3:]], 1).numpy()


def move_points(points: np.ndarray, draw: Draw) -> np.ndarray:
    """Its world flips, rotation and scaling. As there, `points` is overwritten."""
    for axis, flipped in ((1, draw.flip_y), (0, draw.flip_x)):
        if flipped:
            points[:, axis] = -points[:, axis]
    points = _rotate_points(points, draw.turn)
    points[:, :3] *= draw.scale
    return points


def move_boxes(boxes: np.ndarray, draw: Draw) -> np.ndarray:
    """The same steps for boxes of seven or nine columns."""
    boxes = boxes.copy()
    for axis, flipped in ((1, draw.flip_y), (0, draw.flip_x)):
        if flipped:
            boxes[:, axis::7] *= -1
            boxes[:, 6] = -boxes[:, 6] - (1 - axis) * math.pi
    boxes = _rotate_points(boxes, draw.turn)
    boxes[:, 6] += draw.turn
    if boxes.shape[1] > 7:
        boxes[:, 7:9] = _rotate_points(np.pad(boxes[:, 7:9], ((0, 0), (0, 1))), draw.turn)[:, :2]
    boxes[:, :6] *= draw.scale
    boxes[:, 7:] *= draw.scale
    return boxes


def crop(points: np.ndarray, limits: Sequence[float]) -> np.ndarray:
    """Its range mask, which looks at x and y only."""
    x, y = points[:, 0], points[:, 1]
    return points[(x >= limits[0]) & (x <= limits[3]) & (y >= limits[1]) & (y <= limits[4])]


def shuffle(points: np.ndarray) -> np.ndarray:
    return points[np.random.permutation(len(points))]


def augment(
    points: np.ndarray,
    boxes: np.ndarray,
    paste: np.ndarray,
    draw: Draw,
    limits: Sequence[float],
    lean: bool = False,
) -> np.ndarray:
    """All that OpenPCDet does to a cloud between loading it and voxelizing it."""
    return shuffle(crop(move_points(clear_and_paste(points, boxes, paste, lean), draw), limits))


def collate(samples: Sequence[dict[str, np.ndarray]], lean: bool = False) -> dict[str, Any]:
    """Its `collate_batch`, for equal numbers of boxes. `lean` drops the points, and gives tensors,
    which leave a worker through shared memory and not through a pipe."""
    batch = {"gt_boxes": np.stack([sample["gt_boxes"] for sample in samples])}
    for key in ("voxels", "voxel_num_points", "voxel_coords", *["points"] * (not lean)):
        parts = [sample[key] for sample in samples]
        if key in ("voxel_coords", "points"):
            parts = [
                np.pad(own, ((0, 0), (1, 0)), constant_values=b) for b, own in enumerate(parts)
            ]
        batch[key] = np.concatenate(parts)
    return {key: torch.from_numpy(array) for key, array in batch.items()} if lean else batch


def compose_lidar_to_image(camera2lidar: Tensor, intrinsics: Tensor) -> Tensor:
    """[N,4,4]. The frameworks' datasets provide it, so leave it out of a timing."""
    return (intrinsics.double() @ camera2lidar.double().inverse()).float()


def compute_bevfusion_depth(
    points: Tensor, lidar2image: Tensor, img_aug: Tensor, lidar_aug: Tensor, size: Sequence[int]
) -> Tensor:
    """The LiDAR depth image of MIT BEVFusion's view transform, for one sample: [N,H,W]."""
    maps = points.new_zeros(len(lidar2image), *size)
    original = lidar_aug[:3, :3].inverse() @ (points[:, :3] - lidar_aug[:3, 3]).T
    seen = (lidar2image[:, :3, :3] @ original).add_(lidar2image[:, :3, 3:])
    depths = seen[:, 2].clamp_(1e-5, 1e5)
    seen[:, :2] /= seen[:, 2:]
    seen = (img_aug[:, :3, :3] @ seen).add_(img_aug[:, :3, 3:])
    places = seen[:, :2].transpose(1, 2)[..., [1, 0]]
    rows, columns = places.unbind(2)
    inside = (rows >= 0) & (rows < size[0]) & (columns >= 0) & (columns < size[1])
    for camera, own in enumerate(inside):
        pixels = places[camera, own].long()
        maps[camera, pixels[:, 0], pixels[:, 1]] = depths[camera, own]
    return maps


def pool_as_bevfusion(view: BevView, device: str) -> Callable[..., Tensor]:
    """Its geometry, outer product and pool, for one sample: [1,C,X,Y] from [N,D,H,W] and [N,C,H,W].

    `index_add` stands in for its CUDA kernel, which sums each cell's sorted rows.
    """
    ds, ys, xs, bx, dx, counts = (
        torch.tensor(v, device=device)
        for v in (view.ds, view.ys, view.xs, view.bx, view.dx, view.nx)
    )
    frustum = torch.stack(torch.meshgrid(ds, ys, xs, indexing="ij")[::-1], -1)[..., None]
    nx, ny, nz = view.nx

    def pool(depth: Tensor, context: Tensor, *matrices: Tensor) -> Tensor:
        pose, intrinsics, warp, lidar = (m.view(-1, 1, 1, 1, 4, 4)[..., :3, :] for m in matrices)
        rays = warp[..., :3].inverse() @ (frustum - warp[..., 3:])
        rays = torch.cat([rays[..., :2, :] * rays[..., 2:, :], rays[..., 2:, :]], -2)
        points = (pose[..., :3] @ intrinsics[..., :3].inverse() @ rays).add_(pose[..., 3:])
        points = (lidar[..., :3] @ points).add_(lidar[..., 3:]).view(-1, 3)
        rows = (depth[:, None] * context[:, :, None]).movedim(1, 4).reshape(len(points), -1)
        places = ((points - (bx - dx / 2)) / dx).long()
        inside = ((places >= 0) & (places < counts)).all(1)
        rows, (x, y, z) = rows[inside], places[inside].unbind(1)
        cells, order = ((z * nx + x) * ny + y).sort()
        sums = rows.new_zeros(nz * nx * ny, rows.shape[1]).index_add(0, cells, rows[order])
        return sums.view(nz, nx, ny, -1).permute(0, 3, 1, 2).reshape(1, -1, nx, ny).contiguous()

    return pool


def compute_bevdet_depth(
    points: Tensor,
    lidar2image: Tensor,
    img_aug: Tensor,
    size: Sequence[int],
    stride: int,
    depth_range: Sequence[float],
) -> Tensor:
    """BEVDet's `PointToMultiViewDepth`, whose points are not augmented: [N,H/stride,W/stride]."""
    height, width = size[0] // stride, size[1] // stride
    maps = []
    for projection, warp in zip(lidar2image, img_aug, strict=True):
        seen = points[:, :3] @ projection[:3, :3].T + projection[:3, 3]
        seen = torch.cat([seen[:, :2] / seen[:, 2:], seen[:, 2:]], 1) @ warp[:3, :3].T + warp[:3, 3]
        places, depths = (seen[:, :2] / stride).round(), seen[:, 2]
        columns, rows = places.unbind(1)
        inside = (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)
        inside &= (depths >= depth_range[0]) & (depths < depth_range[1])
        places, depths = places[inside], depths[inside]
        pixels = places[:, 1] * width + places[:, 0]
        order = (pixels + depths / 100).argsort()
        pixels, depths = pixels[order], depths[order]
        first = pixels.diff(prepend=pixels.new_full((1,), -1)) != 0
        image = points.new_zeros(height * width)
        image[pixels[first].long()] = depths[first]
        maps.append(image.view(height, width))
    return torch.stack(maps)
