"""The plans behind the stored samples, and the code that stored them.

`python -m tests.compatibility.samples FOLDER` writes a new set. Do that, beside the old sets, when
a format's version is raised. A set that has been released is never changed.
"""

import base64
import concurrent.futures
import contextlib
import gzip
import itertools
import json
import os
import pathlib
import shutil
import sys
import tempfile

import grpc
import numpy as np

import jaxfeed as jf
from jaxfeed.remote import messages
from tests.formats import writing
from tests.support import listed


def row(n):
    return {"ids": np.arange(n % 7 + 1, dtype="i4") + n, "name": f"é{n}"}


def ids():
    return jf.arange(90).shuffle(0).repeat().map(lambda n: {"ids": row(n)["ids"]})


def kept():
    return ids().filter(lambda r: r["ids"][0] % 3, window=8)


# Between them, they hold every kind of cursor, and every stage that is described on the wire.
PLANS = {
    "batches": lambda: jf.arange(90).shuffle(0).map(row).padded_batch(4, lengths=True),
    "packed": lambda: (
        jf.mix([kept(), ids()], {0: [1, 2], 10**5: [2, 1]}).pack(9, window=8).batch(2)
    ),
    "bucketed": lambda: (
        jf.interleave([kept().take(9), kept().skip(3).take(7)], 2, 2)
        .shuffle(0, window=5)
        .repeat()
        .bucket([3, 6], 2, window=4, overlong="drop")
    ),
    "joined": lambda: jf.zip(
        {"a": jf.concatenate([kept().take(5), kept()]), "b": jf.arange(4).repeat()}
    ).padded_batch(2, pad_to=7, fill=-1),
}


def following(batches, count=3):
    return json.loads(json.dumps(listed(itertools.islice(batches, count)), default=repr))


def cached_rows():
    for n in range(5):
        shapes = {"fixed": np.full(2, n, "f2"), "free": np.ones((n, n + 1), bool)}
        yield {**row(n), **shapes, "raw": bytes(n), "pair": (np.int8(n), np.float32(n))}


def cached(folder, rows=cached_rows):
    return jf.from_generator(rows, version=1).cache(folder)


def write_files(folder):
    lines = b'{"x": [1, 2]}\nbad\n{"x": [3]}\n'
    records = [writing.example({"x": [n, n]}) for n in range(3)]
    (folder / "a.txt").write_bytes("one\r\ntwo".encode("utf-16"))
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(lines, mtime=0))
    (folder / "a.csv").write_bytes(b'a;b\n1,5;"x\ny"\n\n2,25;z\n')
    (folder / "a.tfrecord").write_bytes(writing.framed(records))
    (folder / "a.tar").write_bytes(
        gzip.compress(writing.tar([("0.a", b"x"), ("1.a", b"y")]), mtime=0)
    )


def read_files(folder):
    plans = [
        jf.read_text(folder / "a.txt"),
        jf.read_jsonl(folder / "a.jsonl.gz", on_error="skip"),
        jf.read_csv(folder / "a.csv"),
        jf.read_tfrecord(folder / "a.tfrecord", {"x": jf.Spec((2,), "i8")}),
        jf.read_webdataset(folder / "a.tar"),
    ]
    return [following(plan, 9) for plan in plans]


def index_entries(cache):
    """Yields each entry's folder and its manifest, with the file's path cut to its name."""
    for path in sorted(cache.rglob("entry.json")):
        manifest = json.loads(path.read_text())
        folder = os.path.dirname(manifest["of"][0]) + os.sep
        yield path.parent, json.loads(json.dumps(manifest).replace(folder, ""))


@contextlib.contextmanager
def answering(answer):
    """Serves `answer(method, request)`, a list of messages as bytes, and yields the address."""
    handlers = {
        "Describe": grpc.unary_unary_rpc_method_handler(lambda r, _: answer("Describe", r)[0]),
        "Fetch": grpc.unary_stream_rpc_method_handler(lambda r, _: iter(answer("Fetch", r))),
    }
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        server = grpc.server(
            threads, [grpc.method_handlers_generic_handler(messages.SERVICE, handlers)]
        )
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(0).wait()


def call(channel, method, request):
    path = f"/jaxfeed.v1.Worker/{method}"
    if method == "Describe":
        return [channel.unary_unary(path)(request)]
    return list(channel.unary_stream(path)(request))


def remote_batches(address, name):
    remote = jf.connect(address, compress=name == "batches")
    if name == "batches":
        return following(remote[step] for step in range(3))
    with remote.iterate(jf.Threads(0)) as batches:
        return following(batches)


def text(data):
    return base64.b64encode(data).decode()


def _checkpoint(folder):
    import orbax.checkpoint as ocp

    from jaxfeed.orbax import Save

    with iter(PLANS["packed"]()) as batches, ocp.CheckpointManager(folder) as manager:
        batches.skip(11)
        manager.save(11, args=ocp.args.Composite(data=Save(batches)))


def _recording(name):
    calls = {}
    with (
        jf.Worker(PLANS[name](), executor=jf.Threads(1)) as worker,
        grpc.insecure_channel(worker.address) as channel,
    ):

        def answer(method, request):
            replies = call(channel, method, request)
            calls[f"{method} {text(request)}"] = list(map(text, replies))
            return replies

        with answering(answer) as address:
            return {"batches": remote_batches(address, name), "calls": calls}


def _state(name):
    with iter(PLANS[name]()) as batches:
        batches.skip(11)
        return {"state": batches.get_state(), "following": following(batches)}


def store(folder):
    def save(name, value):
        (folder / name).write_text(json.dumps(value, indent=1) + "\n")

    (folder / "files").mkdir(parents=True)
    save("states.json", {name: _state(name) for name in PLANS})
    save("wire.json", {name: _recording(name) for name in PLANS})
    _checkpoint(folder / "orbax")
    cached(folder / "cache")
    write_files(folder / "files")
    with tempfile.TemporaryDirectory() as os.environ["JAXFEED_CACHE"]:
        save("rows.json", read_files(folder / "files"))
        for number, (entry, manifest) in enumerate(
            index_entries(pathlib.Path(os.environ["JAXFEED_CACHE"]))
        ):
            shutil.copytree(entry, folder / "index" / str(number))
            save(f"index/{number}/entry.json", manifest)


if __name__ == "__main__":
    store(pathlib.Path(sys.argv[1]).absolute())
