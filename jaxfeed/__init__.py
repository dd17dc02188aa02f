"""The input pipeline for JAX. JAX is imported when `Infeed` or `host_shard` is first named."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxfeed import image
from jaxfeed.api.batches import Batches
from jaxfeed.api.dataset import Dataset, Stream
from jaxfeed.api.joins import concatenate, interleave, mix, zip
from jaxfeed.api.readers import (
    read_array_record,
    read_arrow,
    read_csv,
    read_images,
    read_jsonl,
    read_npy,
    read_parquet,
    read_text,
    read_tfrecord,
    read_tokens,
    read_webdataset,
)
from jaxfeed.api.sources import (
    arange,
    from_arrays,
    from_generator,
    from_source,
)
from jaxfeed.errors import (
    ClosedError,
    DataError,
    Error,
    ExhaustedError,
    SpecError,
    StateError,
    WorkerError,
)
from jaxfeed.execution.executors import Processes, Threads
from jaxfeed.execution.rendezvous import Rendezvous
from jaxfeed.infeed import HOST
from jaxfeed.queue.padding_queue import PaddingQueue
from jaxfeed.rows.ragged import Ragged
from jaxfeed.rows.spec import Spec

__version__ = "0.1.0"

__all__ = [
    "HOST",
    "Batches",
    "ClosedError",
    "DataError",
    "Dataset",
    "Error",
    "ExhaustedError",
    "Infeed",
    "PaddingQueue",
    "Processes",
    "Ragged",
    "Rendezvous",
    "Spec",
    "SpecError",
    "StateError",
    "Stream",
    "Threads",
    "WorkerError",
    "arange",
    "concatenate",
    "from_arrays",
    "from_generator",
    "from_source",
    "host_shard",
    "image",
    "interleave",
    "mix",
    "read_array_record",
    "read_arrow",
    "read_csv",
    "read_images",
    "read_jsonl",
    "read_npy",
    "read_parquet",
    "read_text",
    "read_tfrecord",
    "read_tokens",
    "read_webdataset",
    "zip",
]

if TYPE_CHECKING:
    from jaxfeed.infeed.feed import Infeed
    from jaxfeed.infeed.hosts import host_shard
else:
    _ON_FIRST_USE = {"Infeed": "jaxfeed.infeed.feed", "host_shard": "jaxfeed.infeed.hosts"}

    def __getattr__(name: str) -> Any:
        if name in _ON_FIRST_USE:
            return getattr(importlib.import_module(_ON_FIRST_USE[name]), name)
        raise AttributeError(f"module 'jaxfeed' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
