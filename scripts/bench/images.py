"""The JPEG workloads. All libraries take their crops from one table, so they do equal work."""

import functools
import importlib.resources
import io
import itertools
import pathlib
from typing import Any

import numpy as np

import jaxfeed as jf
from bench import peers
from bench.cells import Cell, Goal, Workload, throughput, write_once

FILES, CROPS, HEIGHT, WIDTH, SIZE, BATCH = 2000, 20_000, 375, 500, 224, 64
SHORTER_SIDE = 256  # of the images that are saved
_PHOTOS = (
    "astronaut.png",
    "chelsea.png",
    "coffee.png",
    "ihc.png",
    "motorcycle_left.png",
    "rocket.jpg",
)


def photo_path(folder: pathlib.Path, row: int) -> pathlib.Path:
    return folder / "photos" / f"{row % FILES:04}.jpg"


def write_photos(folder: pathlib.Path) -> None:
    """Cuts the files from the photographs that come with scikit-image."""
    from PIL import Image

    data, rng = importlib.resources.files("skimage") / "data", np.random.default_rng(0)
    photos = [Image.open(str(data / name)).convert("RGB") for name in _PHOTOS]
    folder.mkdir(exist_ok=True)
    for row, photo in zip(range(FILES), itertools.cycle(photos)):
        width = min(photo.width, photo.height * WIDTH / HEIGHT) * rng.uniform(0.8, 1)
        height = width * HEIGHT / WIDTH
        left, top = rng.uniform(0, (photo.width - width, photo.height - height))
        part = photo.resize((WIDTH, HEIGHT), box=(left, top, left + width, top + height))
        part.save(folder / f"{row:04}.jpg", quality=90)


def _write(folder: pathlib.Path) -> None:
    write_once(folder / "photos", write_photos)
    rng = np.random.default_rng(0)
    area, aspect = (
        rng.uniform(0.08, 1, 2 * CROPS) * HEIGHT * WIDTH,
        (4 / 3) ** rng.uniform(-1, 1, 2 * CROPS),
    )
    sizes = np.sqrt([area / aspect, area * aspect]).T.astype(int)
    sizes = sizes[(sizes <= (HEIGHT, WIDTH)).all(axis=1)][:CROPS]
    corners, flips = rng.integers((HEIGHT + 1, WIDTH + 1) - sizes), rng.integers(2, size=CROPS)
    crops = np.column_stack([corners, sizes, flips]).astype(np.int32)
    write_once(folder / "crops.npy", lambda path: np.save(path, crops))


def _save_smaller(folder: pathlib.Path) -> None:
    """Saves the photos as docs/media.md says: as pixels, and as JPEGs."""
    import simplejpeg

    _write(folder)
    shrink = functools.partial(jf.image.resize, size=SHORTER_SIDE, fit="cover")
    pixels = jf.read_images(folder / "photos", ["image"]).map(shrink)
    jpegs = pixels.map(
        lambda row: {"image": simplejpeg.encode_jpeg(row["image"], 90, "RGB", "420")}
    )
    write_once(folder / "photos-pixels", pixels.save)
    write_once(folder / "photos-jpeg", jpegs.save)
    crops = np.load(folder / "crops.npy")
    crops[:, :4] = crops[:, :4] * SHORTER_SIDE // HEIGHT
    write_once(folder / "crops-smaller.npy", lambda path: np.save(path, crops))


class Photos:
    """What a user of a peer writes: with Pillow, or with the fastest decoder and resizer."""

    batch_size = BATCH

    def __init__(self, folder: pathlib.Path, fast: bool) -> None:
        self._folder, self._fast = folder, fast
        self._crops = np.load(folder / "crops.npy").tolist()

    def __len__(self) -> int:
        return CROPS

    def __getitem__(self, index: Any) -> tuple[Any, ...]:
        if np.ndim(index):
            return (np.stack([self[row][0] for row in index.tolist()]),)
        top, left, height, width, flip = self._crops[index]
        data = photo_path(self._folder, index).read_bytes()
        if not self._fast:
            from PIL import Image, ImageOps

            box = left, top, left + width, top + height
            image = Image.open(io.BytesIO(data)).resize(
                (SIZE, SIZE), Image.Resampling.BILINEAR, box
            )
            return (np.array(ImageOps.mirror(image) if flip else image),)
        import cv2
        import simplejpeg

        cv2.setNumThreads(0)
        pixels = simplejpeg.decode_jpeg(data, fastdct=True, fastupsample=True)
        pixels = cv2.resize(pixels[top : top + height, left : left + width], (SIZE, SIZE))
        return (cv2.flip(pixels, 1) if flip else pixels,)


def _jaxfeed(folder: pathlib.Path, saved: str | None = None) -> jf.Batches:
    def crop(row: Any) -> tuple[Any]:
        photo, (*box, flip) = row
        return (jf.image.crop(photo["image"], box, SIZE, flip=flip),)

    photos = jf.load(folder / saved) if saved else jf.read_images(folder / "photos", ["image"])
    crops = jf.read_npy(folder / ("crops-smaller.npy" if saved else "crops.npy"))
    rows: jf.Dataset = jf.zip((photos.repeat(), crops))
    return rows.shuffle(0).repeat().map(crop).batch(BATCH)


def _tf(folder: pathlib.Path, fused: bool) -> Any:
    import tensorflow as tf

    def load(path: Any, crop: Any) -> Any:
        data, (top, left, height, width, flip) = tf.io.read_file(path), tf.unstack(crop)
        if fused:
            fast = {"fancy_upscaling": False, "dct_method": "INTEGER_FAST"}
            image = tf.io.decode_and_crop_jpeg(data, crop[:4], 3, **fast)
        else:
            image = tf.io.decode_jpeg(data, 3)[top : top + height, left : left + width]
        image = tf.cast(tf.image.resize(image, (SIZE, SIZE)), tf.uint8)
        return (tf.cond(flip > 0, lambda: tf.reverse(image, [1]), lambda: image),)

    paths = [str(photo_path(folder, row)) for row in range(CROPS)]
    rows = tf.data.Dataset.from_tensor_slices((paths, np.load(folder / "crops.npy")))
    return peers.tf_run(rows.shuffle(CROPS).repeat().map(load, tf.data.AUTOTUNE).batch(BATCH))


def _cell(library: str, setting: str, module: str, run: Any, fast: bool, **options: Any) -> Cell:
    return throughput(library, setting, module, lambda folder: run(Photos(folder, fast), **options))


_FAST = "simplejpeg and OpenCV"
WORKLOADS = {
    "jpeg": Workload(
        "JPEG files of 500x375, randomly cropped, resized to 224 and flipped, in batches of 64",
        "images/s",
        [
            throughput("jaxfeed", "defaults", "jaxfeed", _jaxfeed),
            throughput("tf.data", "defaults", "tensorflow", functools.partial(_tf, fused=False)),
            throughput(
                "tf.data", "fused crop, fast DCT", "tensorflow", functools.partial(_tf, fused=True)
            ),
            _cell("Grain", "defaults, Pillow", "grain", peers.grain_default, False),
            _cell(
                "Grain", f"{_FAST}, 2 threads", "grain", peers.grain_own_shuffle, True, threads=2
            ),
            _cell("PyTorch", "defaults, Pillow", "torch", peers.torch_default, False),
            _cell("PyTorch", f"{_FAST}, 2 workers", "torch", peers.torch_default, True, workers=2),
            _cell("SPDL", f"{_FAST}, 2 threads", "spdl", peers.spdl_numpy_order, True, threads=2),
        ],
        [Goal(1.25, peer) for peer in ("tf.data", "Grain", "PyTorch", "SPDL")],
        _write,
    ),
    "jpeg-saved": Workload(
        f"The same crops, from images that `save` stored with a shorter side of {SHORTER_SIDE}. "
        "The peers read the original files",
        "images/s",
        [
            throughput(
                "jaxfeed",
                "as pixels",
                "jaxfeed",
                functools.partial(_jaxfeed, saved="photos-pixels"),
            ),
            throughput(
                "jaxfeed", "as JPEGs", "jaxfeed", functools.partial(_jaxfeed, saved="photos-jpeg")
            ),
            _cell(
                "Grain", f"{_FAST}, 2 threads", "grain", peers.grain_own_shuffle, True, threads=2
            ),
            _cell("PyTorch", f"{_FAST}, 2 workers", "torch", peers.torch_default, True, workers=2),
            _cell("SPDL", f"{_FAST}, 2 threads", "spdl", peers.spdl_numpy_order, True, threads=2),
        ],
        [Goal(3, peer) for peer in ("Grain", "PyTorch", "SPDL")],
        _save_smaller,
    ),
}
