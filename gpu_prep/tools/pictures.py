"""The charts that the commands draw."""

import io
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFilter, ImageFont

from gpu_prep.dataset import writing

BACKGROUND, TEXT_COLOUR, BAR, WARNING_COLOUR = "#ffffff", "#1c2330", "#3572b0", "#c62828"
DARK_BAR, STRIPE, SATURATED, OCCUPIED = "#234f80", "#e3e7ee", "#fbe0e0", "#aab2c0"
TITLE_HEIGHT = 24
MARGIN = 6
MAX_DILATED_CELLS = 2000  # fewer differing cells than this are enlarged, to be visible
_COLORMAP = np.array([(14, 17, 30), (44, 70, 150), (32, 160, 160), (150, 215, 80), (255, 250, 200)])


def write_png(path: Path, image: Image.Image, inputs: writing.InputPaths = ()) -> None:
    image.save(buffer := io.BytesIO(), "PNG")
    path.parent.mkdir(parents=True, exist_ok=True)
    writing.write_file(path, [buffer.getvalue()], writing.PNG, inputs)


def create_canvas(
    title: str, size: tuple[int, int], colour: str = TEXT_COLOUR
) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    image = Image.new("RGB", size, BACKGROUND)
    draw = ImageDraw.Draw(image)
    draw.font = ImageFont.load_default(13)
    draw.text((MARGIN, 5), title, colour)
    return image, draw


def draw_heat_map(title: str, values: np.ndarray, side: int = 512) -> Image.Image:
    """Non-negative `values` on a log scale, with the first row at the top."""
    levels = np.log1p(values / (np.median(values[values > 0]) if values.any() else 1))
    levels = levels / (np.quantile(levels[levels > 0], 0.995) if levels.any() else 1)
    levels = np.where(values > 0, 0.2 + 0.8 * levels, 0)
    stops = np.linspace(0, 1, len(_COLORMAP))
    colours = np.stack([np.interp(levels, stops, channel) for channel in _COLORMAP.T], axis=-1)
    size = [max(round(side * n / max(values.shape)), 1) for n in values.shape[::-1]]
    resample = Image.Resampling.BOX if max(values.shape) > side else Image.Resampling.NEAREST
    resized = Image.fromarray(colours.astype(np.uint8)).resize((size[0], size[1]), resample)
    image, _ = create_canvas(title, (side + 2 * MARGIN, size[1] + TITLE_HEIGHT + MARGIN))
    image.paste(resized, (MARGIN, TITLE_HEIGHT))
    return image


def draw_histogram(
    title: str,
    counts: np.ndarray,
    labels: Mapping[float, str],
    size: tuple[int, int],
    marker: float | None = None,
    is_warning: bool = False,
    stripes: np.ndarray | None = None,
    valid_range: tuple[float, float] = (0, 1),
) -> Image.Image:
    """Bars on a log scale. Positions on the axis are fractions of its width.

    `marker` is a vertical line, the background changes shade at each of `stripes`, and what lies
    outside `valid_range` is red.
    """
    image, draw = create_canvas(title, size, WARNING_COLOUR if is_warning else TEXT_COLOUR)
    width, baseline = size[0] - 2 * MARGIN, size[1] - 24

    def fill_span(left: float, right: float, top: float, colour: str) -> None:
        first, end = (
            round(MARGIN + min(max(fraction, 0), 1) * width) for fraction in (left, right)
        )
        if first < end:
            draw.rectangle((first, top, end - 1, baseline), colour)

    edges = [] if stripes is None or not len(stripes) else [0, *stripes, 1]
    bands = list(itertools.pairwise(edges))[1::2]
    for low, high in bands:
        fill_span(low, high, TITLE_HEIGHT, STRIPE)
    for low, high in (0, valid_range[0]), (valid_range[1], 1):
        fill_span(low, high, TITLE_HEIGHT, SATURATED)
    heights = np.log1p(counts) / np.log1p(max(counts.max(), 1)) * (baseline - TITLE_HEIGHT - 8)
    for index in np.flatnonzero(counts > 0):
        left, right, top = index / len(counts), (index + 1) / len(counts), baseline - heights[index]
        fill_span(left, right, top, WARNING_COLOUR)
        fill_span(max(left, valid_range[0]), min(right, valid_range[1]), top, BAR)
        for low, high in bands:
            fill_span(
                max(left, low, valid_range[0]), min(right, high, valid_range[1]), top, DARK_BAR
            )
    draw.line((MARGIN, baseline, MARGIN + width, baseline), TEXT_COLOUR)
    if marker is not None:
        draw.line(
            (MARGIN + marker * width, TITLE_HEIGHT, MARGIN + marker * width, baseline),
            WARNING_COLOUR,
            2,
        )
    for fraction, text in labels.items():
        x, half = MARGIN + fraction * width, draw.textlength(text) / 2
        draw.line((x, baseline, x, baseline + 3), TEXT_COLOUR)
        draw.text(
            (min(max(x - half, MARGIN), MARGIN + width - 2 * half), baseline + 4), text, TEXT_COLOUR
        )
    return image


def draw_difference_map(
    title: str, occupied: np.ndarray, differing: np.ndarray, side: int = 720
) -> Image.Image:
    """Two boolean grids of [y, x], with y up. Cells that differ are red, and the others grey."""
    zoom = side / max(occupied.shape)
    height, width = (max(round(zoom * length), 1) for length in occupied.shape)
    pixels = np.full((height, width, 3), 247, np.uint8)
    for cells, colour in ((occupied, OCCUPIED), (differing, WARNING_COLOUR)):
        method = Image.Resampling.BOX if zoom < 1 else Image.Resampling.NEAREST
        scaled = Image.fromarray(cells[::-1].astype(np.float32)).resize((width, height), method)
        mask = Image.fromarray((np.asarray(scaled) > 0).astype(np.uint8))
        if cells is differing and zoom < 5 and np.count_nonzero(cells) < MAX_DILATED_CELLS:
            mask = mask.filter(ImageFilter.MaxFilter(5))
        pixels[np.asarray(mask) > 0] = ImageColor.getrgb(colour)
    image, _ = create_canvas(title, (side + 2 * MARGIN, height + TITLE_HEIGHT + MARGIN))
    image.paste(Image.fromarray(pixels), (MARGIN, TITLE_HEIGHT))
    return image


def tile_images(images: Sequence[Image.Image], columns: int) -> Image.Image:
    """The images in rows of `columns`."""
    rows = [images[start : start + columns] for start in range(0, len(images), columns)]
    heights = [max(image.height for image in row) for row in rows]
    width = max(sum(image.width for image in row) for row in rows)
    sheet = Image.new("RGB", (width, sum(heights)), BACKGROUND)
    for row_index, row in enumerate(rows):
        for column_index, image in enumerate(row):
            sheet.paste(image, (sum(i.width for i in row[:column_index]), sum(heights[:row_index])))
    return sheet
