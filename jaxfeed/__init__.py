"""The input pipeline for JAX. JAX and gRPC are imported when a name that needs them is used."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxfeed import audio, image, text, video
from jaxfeed.api.batches import Batches
from jaxfeed.api.dataset import Dataset, Stream
from jaxfeed.api.joins import concatenate, interleave, mix, zip
from jaxfeed.api.padding_queue import PaddingQueue
from jaxfeed.api.readers import (
    read_array_record,
    read_arrow,
    read_csv,
    read_images,
    read_jsonl,
    read_megatron,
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
    from_shards,
    from_source,
    from_table,
    load,
)
from jaxfeed.api.tfds import read_tfds
from jaxfeed.errors import (
    ClosedError,
    DataError,
    Error,
    ExhaustedError,
    SpecError,
    StateError,
    WorkerError,
)
from jaxfeed.infeed import HOST
from jaxfeed.iteration.iterator import Iterator
from jaxfeed.iteration.states import merge_states
from jaxfeed.plan.contracts.source import Source
from jaxfeed.rows.ragged import Ragged
from jaxfeed.rows.spec import Spec
from jaxfeed.runtime.executors import Executor, Processes, Threads
from jaxfeed.runtime.rendezvous import Rendezvous

__version__ = "0.1.0"

__all__ = [
    "HOST",
    "Batches",
    "ClosedError",
    "Credentials",
    "DataError",
    "Dataset",
    "Error",
    "Executor",
    "ExhaustedError",
    "Infeed",
    "Iterator",
    "PaddingQueue",
    "Processes",
    "Ragged",
    "Rendezvous",
    "Source",
    "Spec",
    "SpecError",
    "StateError",
    "Stream",
    "Threads",
    "Worker",
    "WorkerClient",
    "WorkerError",
    "arange",
    "audio",
    "concatenate",
    "connect",
    "from_arrays",
    "from_generator",
    "from_shards",
    "from_source",
    "from_table",
    "host_shard",
    "image",
    "interleave",
    "load",
    "merge_states",
    "mix",
    "ray_workers",
    "read_array_record",
    "read_arrow",
    "read_csv",
    "read_images",
    "read_jsonl",
    "read_megatron",
    "read_npy",
    "read_parquet",
    "read_text",
    "read_tfds",
    "read_tfrecord",
    "read_tokens",
    "read_webdataset",
    "text",
    "video",
    "zip",
]

if TYPE_CHECKING:
    from jaxfeed.infeed.feed import Infeed
    from jaxfeed.infeed.shares import host_shard
    from jaxfeed.remote.client import WorkerClient, connect
    from jaxfeed.remote.on_ray import ray_workers
    from jaxfeed.remote.security import Credentials
    from jaxfeed.remote.worker import Worker
else:
    _ON_FIRST_USE = {
        "Credentials": "jaxfeed.remote.security",
        "Infeed": "jaxfeed.infeed.feed",
        "Worker": "jaxfeed.remote.worker",
        "WorkerClient": "jaxfeed.remote.client",
        "connect": "jaxfeed.remote.client",
        "host_shard": "jaxfeed.infeed.shares",
        "ray_workers": "jaxfeed.remote.on_ray",
    }

    def __getattr__(name: str) -> Any:
        if name in _ON_FIRST_USE:
            return getattr(importlib.import_module(_ON_FIRST_USE[name]), name)
        raise AttributeError(f"module 'jaxfeed' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
