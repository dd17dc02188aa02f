"""Draws the images of a batch on one sheet, for checking augmentation by eye."""

import math
import pathlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxfeed import extras
from jaxfeed.cli import texts
from jaxfeed.errors import SpecError
from jaxfeed.rows.spec import Array

_MOST_IMAGES, _MOST_FRAMES = 64, 8
_SMALLEST, _LARGEST = 64, 256  # the longer side of a tile
_GAP, _LINE, _CAPTION = 4, 14, 20
_BACKGROUND = (48, 48, 48)
_CHANNELS = (1, 3, 4)


def write(path: str, leaves: Mapping[str, Any], batch_axes: int) -> list[str]:
    """Writes a block of tiles for each leaf that looks like images, and returns their captions."""
    pillow, draw = (extras.load(f"PIL.{n}", "image", "--images") for n in ("Image", "ImageDraw"))
    if pathlib.Path(path).suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise SpecError(f"--images is {path!r}. Give a name that ends in .png or .jpg.")
    blocks, captions = {}, _captions(leaves, batch_axes)
    for name, leaf in leaves.items():
        if (clips := _clips(leaf, batch_axes)) is None:
            continue
        count, frames = clips.shape[:2]
        chosen = np.linspace(0, frames - 1, min(frames, _MOST_FRAMES)).round().astype(int)
        pixels, note = _as_rgb(clips[: _MOST_IMAGES // len(chosen), chosen])
        of_frames = f", {len(chosen)} of {frames} frames" if frames > 1 else ""
        blocks[f"{name}: {len(pixels)} of {count}{of_frames}{note}"] = _block(
            pillow, draw, pixels, captions
        )
    if not blocks:
        shapes = {name: getattr(leaf, "shape", ()) for name, leaf in leaves.items()}
        raise SpecError(
            f"No field looks like images: the shapes are {shapes}. Decode them with jf.image."
        )
    width = max(400, *(block.width for block in blocks.values()))
    height = sum(block.height + _CAPTION for block in blocks.values())
    sheet, top = pillow.new("RGB", (width, height), _BACKGROUND), 0
    for caption, block in blocks.items():
        draw.Draw(sheet).text((_GAP, top + _GAP), caption, "white")
        sheet.paste(block, (0, top + _CAPTION))
        top += block.height + _CAPTION
    sheet.save(path)
    return list(blocks)


def _captions(leaves: Mapping[str, Any], batch_axes: int) -> list[str]:
    """Returns each row's number, and its fields that are one integer or one string."""
    columns = [
        np.ravel(leaf)[:_MOST_IMAGES].tolist()
        for leaf in leaves.values()
        if np.ndim(leaf) == batch_axes
        and all(isinstance(v, int | str | np.integer) for v in np.ravel(leaf))
    ]
    return [
        texts.printable(
            " ".join(
                [f"#{n}", *(str(own[n])[:80].replace("\n", " ") for own in columns if n < len(own))]
            )
        )
        for n in range(_MOST_IMAGES)
    ]


def _clips(leaf: Any, batch_axes: int) -> Array | None:
    """Returns a leaf as `(rows, frames, height, width, channels)`, if it looks like images."""
    if not isinstance(leaf, np.ndarray) or leaf.dtype.kind not in "biufV" or not leaf.size:
        return None
    rows = leaf.reshape(-1, *leaf.shape[batch_axes:])
    if rows.ndim == 3:
        rows = rows[..., None]
    elif rows.ndim > 3 and rows.shape[-1] not in _CHANNELS:
        rows = np.moveaxis(rows, -3, -1) if rows.shape[-3] in _CHANNELS else rows[..., None]
    if rows.ndim < 4 or min(rows.shape[-3:-1]) <= max(_CHANNELS):  # such as a list of boxes
        return None
    return rows.reshape(len(rows), -1, *rows.shape[-3:])


def _as_rgb(clips: Array) -> tuple[Array, str]:
    """Returns uint8 RGB, and a note if the values had to be stretched to be seen."""
    note, clips = "", clips[..., :3]
    if clips.dtype != np.uint8 or (clips.shape[-1] == 1 and clips.max() < 128):  # as in a mask
        values = clips.astype(np.float32)
        finite = values[np.isfinite(values)]
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
        values = (np.nan_to_num(values, nan=low).clip(low, high) - low) / (high - low or 1)
        clips, note = (255 * values).round().astype(np.uint8), f", from {low:.4g} to {high:.4g}"
    return np.broadcast_to(clips, (*clips.shape[:-1], 3)), note


def _block(pillow: Any, draw: Any, clips: Array, captions: list[str]) -> Any:
    """Lays out single images in a square, and clips one to a line."""
    count, frames, height, width = clips.shape[:4]
    across, side = frames if frames > 1 else math.ceil(math.sqrt(count)), max(height, width)
    scale = min(_LARGEST / side, math.ceil(_SMALLEST / side))
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    resample = pillow.Resampling.NEAREST if scale >= 1 else pillow.Resampling.BILINEAR
    right, down = size[0] + _GAP, size[1] + _LINE + _GAP
    whole = across * right + _GAP, math.ceil(count * frames / across) * down
    block = pillow.new("RGB", whole, _BACKGROUND)
    for number, pixels in enumerate(clips.reshape(-1, height, width, 3)):
        tile = pillow.new("RGB", (size[0], size[1] + _LINE), _BACKGROUND)
        tile.paste(pillow.fromarray(pixels).resize(size, resample))
        if number % frames == 0:
            draw.Draw(tile).text((0, size[1]), captions[number // frames], "white")
        block.paste(tile, (_GAP + number % across * right, number // across * down))
    return block
