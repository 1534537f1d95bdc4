"""Train a small lift-splat model to mark cars on a BEV grid from six simulated cameras.

Each step turns the LiDAR frame by a new angle, so the plan is rebuilt, as under augmentation.
"""

import numpy as np
import torch
from torch import Tensor, nn

import gpu_prep as gp
from gpu_prep import simulate

VIEW = gp.load_config(
    "bevdet-nuscenes",
    feature_size=(8, 22),
    depth_range=(1, 21, 1),
    x_range=(-16, 16, 1),
    y_range=(-16, 16, 1),
)


class LiftSplat(nn.Module):
    def __init__(self, channels: int = 16) -> None:
        super().__init__()
        self.sizes = [len(VIEW.ds), channels]
        self.lift = nn.Sequential(nn.Conv2d(2, 32, 1), nn.ReLU(), nn.Conv2d(32, sum(self.sizes), 1))
        self.plan, self.pool = gp.nn.BevPoolPlan(VIEW), gp.nn.BevPool(axes="chw")
        self.head = nn.Sequential(
            nn.Conv2d(channels, channels, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(channels, 1, 3, padding=1),
        )

    def forward(self, images: Tensor, calibration: dict[str, Tensor]) -> Tensor:
        depth, context = self.lift(images).split(self.sizes, dim=1)
        return self.head(self.pool(depth.softmax(1), context, self.plan(**calibration)))[0, 0]


def main() -> None:
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    scenes = [simulate.make_scene(seed, cars=6, extent=14) for seed in range(8)]
    # In place of a backbone's features: each pixel's nearness and shine.
    views = [simulate.render(scene, VIEW.xs, VIEW.ys) for scene in scenes]
    images = [torch.tensor(np.stack([5 / d, shine / 50], 1)).float() for d, shine in views]
    calibration = {name: torch.from_numpy(m) for name, m in simulate.calibration().items()}
    y, x = np.mgrid[-15.5:16, -15.5:16]

    model, losses = LiftSplat(), []
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    for step in range(200):
        angle, index = rng.uniform(-np.pi, np.pi), step % len(scenes)
        turn = gp.pose_matrix((np.cos(angle / 2), 0, 0, np.sin(angle / 2)), (0, 0, 0))
        centres = scenes[index].cars[:, :2] @ turn[:2, :2].T
        cars = np.any([np.hypot(x - cx, y - cy) < 1.8 for cx, cy in centres], axis=0)
        logits = model(images[index], calibration | {"lidar_aug_matrix": torch.from_numpy(turn)})
        loss = nn.functional.binary_cross_entropy_with_logits(logits, torch.tensor(cars).float())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step % 40 == 39:
            print(f"step {step + 1} loss {np.mean(losses[-40:]):.6f}")


if __name__ == "__main__":
    main()
