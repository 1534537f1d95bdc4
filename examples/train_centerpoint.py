"""Train a small CenterPoint, report its average precision, and draw its boxes over a scan.

It uses simulated streets, or a KITTI directory if given one. On a GPU, nothing between the upload
of a batch and its loss synchronizes. On a CPU, two runs print the same numbers.
"""

import argparse
from pathlib import Path
from typing import Any

import detection_data
import detection_report
import numpy as np
import torch
from detection_data import CLASSES, Splits
from torch import Tensor, nn
from torch.utils.data import DataLoader

import gpu_prep as gp

STRIDE = 2  # pillars per heatmap cell
VALUE_CHANNELS = 8
# A box is unchanged by a rotation of pi, so the head predicts twice the heading.
HEADING_FACTOR = 2


def create_block(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


class CenterPoint(nn.Module):
    """A pillar encoder, a backbone with two scales, and a head for the heatmap and box values."""

    def __init__(self, config: gp.VoxelConfig, width: int = 32) -> None:
        super().__init__()
        self.config = config
        self.encoder = gp.nn.PillarEncoder(config, channels=[width], canvas="nhwc")
        self.encoder.pfn_layers[0].norm.momentum = 0.1  # the default of 0.01 suits long schedules
        self.fine = nn.Sequential(create_block(width, width, STRIDE), create_block(width, width))
        self.coarse = nn.Sequential(
            create_block(width, 2 * width, 2),
            create_block(2 * width, 2 * width),
            nn.ConvTranspose2d(2 * width, width, 2, 2),
        )
        output = nn.Conv2d(width, len(CLASSES) + VALUE_CHANNELS, 1)
        nn.init.constant_(output.bias[: len(CLASSES)], -4)  # nearly all cells are background
        self.head = nn.Sequential(create_block(width, width), output)

    def forward(self, points: Tensor | gp.nn.PackedPoints) -> tuple[Tensor, Tensor]:
        features = self.fine(self.encoder(points).permute(0, 3, 1, 2))
        outputs = self.head(features + self.coarse(features))
        return outputs[:, : len(CLASSES)], outputs[:, len(CLASSES) :]


def compute_loss(model: CenterPoint, batch: dict[str, Any]) -> Tensor:
    """A focal loss on the heatmap, plus an L1 loss on the values at the boxes' cells."""
    logits, values = model(batch["points"])
    boxes = [
        torch.cat([sample[:, :6], sample[:, 6:] * HEADING_FACTOR], 1) for sample in batch["boxes"]
    ]
    targets = gp.build_center_targets(boxes, batch["labels"], model.config, len(CLASSES), STRIDE)
    scores, log_sigmoid = logits.sigmoid(), nn.functional.logsigmoid
    positive_loss = -((1 - scores) ** 2) * log_sigmoid(logits)
    negative_loss = -(scores**2) * log_sigmoid(-logits) * (1 - targets.heatmap) ** 4
    focal_loss = torch.where(targets.heatmap == 1, positive_loss, negative_loss).sum()

    is_box = targets.cells >= 0
    cells = targets.cells.clamp(min=0).long()[:, None].expand(-1, VALUE_CHANNELS, -1)
    errors = values.flatten(2).gather(2, cells).transpose(1, 2) - targets.values
    box_loss = (errors.abs().sum(2) * is_box).sum()
    return (focal_loss + 0.5 * box_loss) / is_box.sum().clamp(min=1)


def upload_batch(batch: dict[str, Any], device: torch.device) -> dict[str, Any]:
    return {
        "points": batch["points"].to(device, non_blocking=True),
        "boxes": [sample.to(device, non_blocking=True) for sample in batch["boxes"]],
        "labels": [sample.to(device, non_blocking=True) for sample in batch["labels"]],
    }


def train(model: CenterPoint, splits: Splits, options: argparse.Namespace) -> None:
    sample_count = options.steps * options.batch_size
    loader = DataLoader(
        detection_data.TrainingSamples(splits.training, sample_count, options.seed),
        options.batch_size,
        num_workers=options.workers,
        collate_fn=gp.PointCollate(ragged=["boxes", "labels"]),
        pin_memory=options.device.type == "cuda",
    )
    optimizer = torch.optim.AdamW(model.parameters(), options.learning_rate, betas=(0.9, 0.99))
    # The learning rate rises linearly for a tenth of the steps, and then falls linearly.
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(10 * (step + 1) / options.steps, 1 - step / options.steps)
    )
    model.train()
    losses = []
    for step, batch in enumerate(loader, 1):
        loss = compute_loss(model, upload_batch(batch, options.device))
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 10)
        optimizer.step()
        schedule.step()
        losses.append(loss.detach())
        if step % max(options.steps // 10, 1) == 0:
            print(f"step {step} loss {torch.stack(losses).mean():.4f}", flush=True)
            losses.clear()


@torch.no_grad()
def detect_objects(model: CenterPoint, points: Tensor) -> gp.Detections:
    """Return one scan's detections as NumPy arrays, by descending score."""
    logits, values = model(points)
    candidates = gp.decode_center_boxes(logits.sigmoid(), values, model.config, STRIDE, 300)
    boxes, scores, labels = (array[0] for array in candidates)
    boxes[:, 6] /= HEADING_FACTOR
    kept = gp.apply_nms(boxes, scores, threshold=0.01, max_output=100)
    return gp.Detections(*(array[kept].cpu().numpy() for array in (boxes, scores, labels)))


def evaluate(model: CenterPoint, splits: Splits, options: argparse.Namespace) -> None:
    model.eval()
    low, high = np.reshape(model.config.point_cloud_range, (2, 3))[:, :2]
    detections, truths = [], []
    for load_frame in splits.validation:
        points, boxes, labels = load_frame()
        detections.append(detect_objects(model, torch.tensor(points, device=options.device)))
        is_in_range = ((boxes[:, :2] >= low) & (boxes[:, :2] < high)).all(1)
        truths.append((boxes[is_in_range], labels[is_in_range]))
    print(f"{len(truths)} validation frames:")
    for label, name in enumerate(CLASSES):
        result = detection_report.evaluate_class(label, detections, truths)
        print(
            f"{name:<10} AP {result.average_precision:.3f} at 3-D IoU "
            f"{detection_report.MIN_IOU[label]:.2f}; found {result.true_positives} of "
            f"{result.object_count}, with {result.false_positives} false positives"
        )
    picture = detection_report.draw_scan(splits.validation[0](), detections[0], model.config)
    options.picture.parent.mkdir(parents=True, exist_ok=True)
    picture.save(options.picture)
    print(f"wrote {options.picture}")


def parse_options() -> tuple[argparse.Namespace, Splits]:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--kitti", type=Path, help="a directory with velodyne, label_2 and calib, or its parent")
    add("--steps", type=int, default=1000)
    add("--batch-size", type=int, default=2)
    add("--learning-rate", type=float, default=0.01)
    add("--streets", type=int, default=160, help="simulated streets; a fifth are for validation")
    add("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--workers", type=int, default=0, help="DataLoader processes")
    add("--seed", type=int, default=0)
    add("--picture", type=Path, default="out/detections.png")
    options = parser.parse_args()
    for name, minimum in {
        "steps": 1,
        "batch_size": 1,
        "streets": 5,
        "workers": 0,
        "seed": 0,
    }.items():
        if (value := getattr(options, name)) < minimum:
            parser.error(f"--{name.replace('_', '-')} must be at least {minimum}, got {value}")
    if options.picture.suffix.lower() != ".png":
        parser.error(f"--picture must end in .png, got {options.picture}")
    if options.kitti is None:
        return options, detection_data.list_simulated_frames(options.streets)
    try:
        return options, detection_data.list_kitti_frames(options.kitti)
    except (OSError, ValueError) as error:
        parser.error(f"--kitti: {error}")


def main() -> None:
    options, splits = parse_options()
    torch.manual_seed(options.seed)
    model = CenterPoint(splits.config).to(options.device, memory_format=torch.channels_last)
    train(model, splits, options)
    evaluate(model, splits, options)


if __name__ == "__main__":
    main()
