"""Opens a video in the way that its format allows, and keeps a few files' indexes at hand."""

import contextlib
import threading
from collections.abc import Iterator

from jaxfeed.audio import ffmpeg
from jaxfeed.runtime import cores
from jaxfeed.storage import references
from jaxfeed.storage.files import File
from jaxfeed.storage.references import Reader
from jaxfeed.video.indexed import Indexed
from jaxfeed.video.scanned import Scanned
from jaxfeed.video.track import UndecodedError

_FEWEST_KEPT = 8
# The files that no thread is using, the least recent first. They hold memory, but no descriptor.
_idle: list[tuple[File, Indexed]] = []
_lock = threading.Lock()


@contextlib.contextmanager
def opened(file: File | bytes, by_time: bool = False) -> Iterator[Indexed | Scanned]:
    """Yields a track that can find frames by their numbers or, with `by_time`, by their times."""
    with references.naming(file):
        with _indexed(file) as track:
            if track.has_times if by_time else track.length:
                yield track
                return
        with ffmpeg.opened(references.whole(file), "video") as container:
            yield Scanned(container)


@contextlib.contextmanager
def from_start(file: File | bytes) -> Iterator[Scanned]:
    """With intra refresh, a keyframe is only where the picture begins to be renewed."""
    with references.naming(file), ffmpeg.opened(references.whole(file), "video") as container:
        track = Scanned(container)
        track.trusts_keyframes = False
        try:
            yield track
        except UndecodedError as error:
            raise error.args[0] from None


@contextlib.contextmanager
def _indexed(file: File | bytes) -> Iterator[Indexed]:
    ffmpeg.check_size(file, "video")
    with _lock:
        place = next((n for n, (own, _) in enumerate(_idle) if own == file), None)
        track = None if place is None else _idle.pop(place)[1]
    reader = track.reader if track else Reader(file)
    with contextlib.ExitStack() as closing, ffmpeg.reading(reader, "video"):
        if track is None:
            track = Indexed(closing.enter_context(ffmpeg.container_of(reader, "video")), reader)
        else:
            closing.callback(track.close)
        yield track
        if isinstance(file, bytes):
            return
        closing.pop_all()
    with _lock:
        _idle.append((file, track))
        while len(_idle) > max(cores.usable(), _FEWEST_KEPT):
            _idle.pop(0)[1].close()
