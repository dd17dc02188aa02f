"""What `test_hosts.py` runs under `jax.distributed`. Each host writes its findings as JSON."""

import itertools
import json
import logging.handlers
import pathlib
import sys

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.experimental.layout import Format, Layout
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxfeed as jf
from tests.streams import corpora
from tests.support import Recorded, described, plain


def documents(n, seed):
    sizes = np.clip(np.random.default_rng(seed).lognormal(2.5, 0.8, n).astype(int), 1, 64)
    offsets = np.cumsum([0, *sizes])
    return jf.from_arrays({"tokens": jf.Ragged(np.arange(offsets[-1], dtype="i4") + seed, offsets)})


def mixed_and_packed():
    parts = [documents(300, seed).shuffle(seed).repeat() for seed in (1, 2)]
    parts[1] = parts[1].filter(lambda row: len(row["tokens"]) % 5)
    return jf.mix(parts, [3, 1]).pack(64, window=100).batch(8).take(12)


def bucketed():
    return documents(640, 3).shuffle(0).bucket([6, 10, 16, 24, 40, 64], 8, window=320)


def grid(rows=16):
    tokens = np.arange(rows * 8, dtype="i4").reshape(rows, 8)
    return {"tokens": tokens, "label": np.arange(rows, dtype="i4"), "weight": np.ones(rows, "f4")}


def gathered(batch):
    return plain(multihost_utils.process_allgather(batch, tiled=True))


def over(*spec, shape=(-1,), order=None):
    devices = np.array(jax.devices())[order or slice(None)].reshape(shape)
    return NamedSharding(Mesh(devices, ("data", "model")[: len(shape)]), P(*spec))


def failure(action):
    try:
        action()
    except Exception as error:
        return f"{type(error).__name__}: {described(error)}"


def shards_are_right(batch, expected):
    pairs = zip(jax.tree.leaves(batch), jax.tree.leaves(expected), strict=True)
    return all(
        found.shape == whole.shape and np.array_equal(shard.data, whole[shard.index])
        for found, whole in pairs
        for shard in found.addressable_shards
    )


def save(folder):
    import orbax.checkpoint as ocp

    from jaxfeed.orbax import Save

    with jf.Infeed(mixed_and_packed()) as feed, ocp.CheckpointManager(folder / "v0") as manager:
        batches = [gathered(batch) for batch in itertools.islice(feed, 7)]
        state = feed.get_state()
        manager.save(7, args=ocp.args.Composite(data=Save(feed)))
        saving = ocp.v1.save_checkpointables_async(folder / "v1", {"data": feed})
        batches += map(gathered, feed)
        saving.result()
    if jax.process_index() == 0:
        (folder / "state.json").write_text(json.dumps(state))
    return {"batches": batches, "state": state}


def resume(folder):
    with jf.Infeed(mixed_and_packed()) as feed:
        feed.set_state(json.loads((folder / "state.json").read_text()))
        return list(map(gathered, feed))


def resume_with_orbax(folder):
    import orbax.checkpoint as ocp

    from jaxfeed.orbax import Restore

    with jf.Infeed(mixed_and_packed()) as feed, ocp.CheckpointManager(folder / "v0") as manager:
        manager.restore(7, args=ocp.args.Composite(data=Restore(feed)))
        first = list(map(gathered, feed))
        ocp.v1.load_checkpointables(folder / "v1", {"data": feed})
        return [first, list(map(gathered, feed))]


def resume_another_plan(folder):
    import orbax.checkpoint as ocp

    feed = jf.Infeed(mixed_and_packed().take(12) if jax.process_index() else mixed_and_packed())
    return failure(lambda: ocp.v1.load_checkpointables(folder / "v1", {"data": feed}))


def evaluate(folder):
    total = jax.jit(lambda b: (b["valid"].sum(), (b["x"] * b["valid"]).sum()))
    path = folder / f"three-{jax.process_index()}" / "rows.npy"
    path.parent.mkdir()
    np.save(path, np.array([5, 6, 7]))
    source, found = Recorded(1003), {}
    for name, rows in {"many": jf.from_source(source), "few": jf.read_npy(path)}.items():
        with jf.Infeed(jf.zip({"x": rows}).batch(32, "pad")) as feed:
            sums = [(plain(total(batch)), batch["x"].shape) for batch in feed]
        count, value = np.sum([pair for pair, _ in sums], axis=0).tolist()
        found[name] = [len(sums), count, value, list({shape for _, shape in sums})]
    return found | {"reads": len(source.reads)}


def buckets(folder):
    traced = []
    step = jax.jit(lambda batch: traced.append(1) or batch["tokens"].sum())
    with jf.Infeed(bucketed()) as feed:
        steps = [(batch["tokens"].shape, int(step(batch))) for batch in feed]
    return {"steps": steps, "compilations": len(traced)}


def meshes(folder):
    """Four hosts with two devices each."""
    shardings = {
        "model axis across hosts": over("data", shape=(2, 4)),
        "every host on the model axis": over("data", shape=(2, 4), order=[0, 2, 4, 6, 1, 3, 5, 7]),
        "any order": over("data", order=[5, 0, 3, 6, 1, 7, 2, 4]),
        "replicated": over(),
        "two of the hosts": over("data", order=[2, 3, 4, 5]),
        "by field": {
            "tokens": over("data", "model", shape=(2, 4)),
            "label": over(("data", "model"), shape=(2, 4)),
            "weight": over(shape=(2, 4)),
        },
    }
    found = {}
    for name, sharding in shardings.items():
        size = 2 if "model" in name else 8  # fewer rows than hosts
        source, arrays = Recorded(16), grid()
        rows = jf.from_source(source, jf.Spec((), "i8"), version=1)
        spec = {key: jf.Spec(value.shape[1:], value.dtype) for key, value in arrays.items()}
        plan = rows.map(lambda i, a=arrays: {k: v[i] for k, v in a.items()}, spec=spec).batch(size)
        with jf.Infeed(plan, sharding) as feed:
            batches, reads = list(feed), sorted(source.reads)
        right = all(itertools.starmap(shards_are_right, zip(batches, plan, strict=True)))
        found[name] = {"right": right, "reads": reads}
    return found


def item_shapes(folder):
    rows = jf.from_arrays(grid(32) | {"name": list(map(str, range(32)))})
    sharding = dict.fromkeys(grid(), over("data")) | {"name": jf.HOST}
    found = {}
    for name, plan in {"shared": rows.batch(8), "whole": rows.batch(8).map(dict)}.items():
        with jf.Infeed(plan, sharding) as feed:
            found[name] = [plain(next(feed)["name"]), feed.specs[0]["name"].shape]
    plan = jf.from_arrays(grid(32)).batch(8).stack(2)
    with jf.Infeed(plan) as feed:
        found["stacks"] = all(itertools.starmap(shards_are_right, zip(feed, plan, strict=True)))
    plan = jf.from_arrays(grid()["tokens"]).batch(8)
    layout = Format(Layout(major_to_minor=(1, 0)), over("data"))
    with jf.Infeed(plan, layout, on_device=lambda x, key: x - x.min(), seed=0) as feed:
        jax.jit(lambda x: x).lower(feed.specs[0]).compile()
        found["on_device"] = gathered(list(feed)[1])
    return found


def live(folder):
    sharding, host = over("data", shape=(2, 4)), jax.process_index()
    index, count = jf.host_shard(sharding)
    own = [np.arange(4).reshape(count, -1)[index] + 10 * n for n in range(3 + index)]
    found = {"shard": [index, count], "default shard": jf.host_shard()}
    with jf.Infeed(own, sharding, local=True, uneven="drop") as feed:
        found["shape"] = feed.specs[0].shape
        found["local"] = list(map(gathered, feed))
        found["dropped"] = feed.stats()["dropped_batches"]
    generated = jf.from_generator(lambda: range(index * 10, index * 10 + 4)).batch(2)
    found["generator"] = list(map(gathered, jf.Infeed(generated, sharding, local=True)))
    found["whole"] = list(map(gathered, jf.Infeed([np.arange(8)] * 2, local=False)))
    found["one empty"] = list(jf.Infeed([np.arange(2)] * (host != 2), local=True, uneven="drop"))

    def breaking():
        yield np.arange(2)
        if host == 1:
            raise jf.ClosedError("Its queue was closed.")
        yield np.arange(2)

    short = [np.arange(4), np.arange(2 if host == 3 else 4)]
    return found | {
        "uneven": failure(lambda: list(jf.Infeed(own, sharding, local=True))),
        "unsaid": failure(lambda: jf.Infeed(own)),
        "on a plan": failure(lambda: jf.Infeed(bucketed(), local=True)),
        "not whole": failure(lambda: list(jf.Infeed([np.arange(8) + host], local=False))),
        "not replicas": failure(lambda: list(jf.Infeed([own[0] + host], sharding, local=True))),
        "failing": failure(lambda: list(jf.Infeed(breaking(), local=True))),
        "short": failure(lambda: list(jf.Infeed(short, local=True))),
    }


def differences(folder):
    odd, rows = jax.process_index() == 2, jf.arange(64)
    path = folder / f"files-{jax.process_index()}" / f"{'b' if odd else 'a'}.npy"
    path.parent.mkdir()
    np.save(path, np.arange(64))

    def skipping(rows):
        feed = jf.Infeed(rows.batch(8))
        next(feed)
        feed.skip(1 + odd)
        next(feed)

    def restoring(odd):
        feed = jf.Infeed(rows.shuffle(int(odd)).batch(8))
        feed.set_state(iter(rows.shuffle(0).batch(8)).get_state())
        next(feed)

    def failing():
        feed = jf.Infeed(rows.map(lambda i: 1 // int(i != 12)).batch(8))
        next(feed)
        return [failure(lambda: next(feed)) is not None for _ in range(2)] + [feed.step]

    return {
        "seed": failure(lambda: next(jf.Infeed(rows.shuffle(int(odd)).batch(8)))),
        "code": failure(lambda: next(jf.Infeed(rows.map(np.abs if odd else np.negative).batch(8)))),
        "files": failure(lambda: next(jf.Infeed(jf.read_npy(path).batch(8)))),
        "values": failure(lambda: next(jf.Infeed(jf.from_arrays(np.arange(8) + odd).batch(8)))),
        "empty": failure(lambda: next(jf.Infeed(jf.arange(0 if odd else 8).batch(8)))),
        "sharding": failure(lambda: next(jf.Infeed(rows.batch(8), over() if odd else None))),
        "step": failure(lambda: skipping(rows)),
        "stream step": failure(lambda: skipping(rows.filter(lambda _: True))),
        "unreadable": failure(lambda: next(jf.Infeed(rows.map(lambda i: 1 // (not odd)).batch(8)))),
        "state": failure(lambda: restoring(odd)),
        "state on host 0": failure(lambda: restoring(jax.process_index() == 0)),
        "failing": failing(),
    }


def in_lanes(folder, seen=None):
    def tokenise(row):
        (set() if seen is None else seen).add(int(row["id"]))
        return corpora.tokenise(row)

    rows = jf.read_jsonl(f"{folder}/corpus/*.zst", stream=True).shuffle(0).repeat()
    return rows.map(tokenise).pack(32, split=True).batch(16, lanes=8).take(20)


def save_lanes(folder):
    import orbax.checkpoint as ocp

    from jaxfeed.orbax import Save

    plan = in_lanes(folder, seen := set())
    seen.clear()  # of the first rows, which gave the spec
    with jf.Infeed(plan) as feed, ocp.CheckpointManager(folder / "lanes") as manager:
        feed.skip(2)
        batches = [gathered(batch) for batch in itertools.islice(feed, 5)]
        manager.save(7, args=ocp.args.Composite(data=Save(feed)))
        state = feed.get_state()
        batches += map(gathered, feed)
        assert feed.get_state()["step"] == 20
    return {"batches": batches, "state": state, "seen": sorted(seen)}


def resume_lanes(folder):
    import orbax.checkpoint as ocp

    from jaxfeed.orbax import Restore

    with jf.Infeed(in_lanes(folder)) as feed, ocp.CheckpointManager(folder / "lanes") as manager:
        manager.restore(7, args=ocp.args.Composite(data=Restore(feed)))
        return list(map(gathered, feed))


# The weights, the batch size and the row length of each leg of one run.
RECIPES = [
    ({"a": 2, "b": 1}, 8, 32),
    ({"a": 1, "b": 1, "c": 2}, 8, 32),
    ({"a": 3, "c": 1}, 16, 32),
    ({"a": 1, "b": 2, "c": 1}, 24, 64),
]
CHANGES = {"weights", "sources", "batch_size", "row_length"}
LEG_STEPS = 5


def recipe(folder, leg):
    """The leg after the last change has the same plan, and runs to the end of the data."""
    weights, size, length = RECIPES[min(leg, len(RECIPES) - 1)]
    parts = {
        name: jf.read_jsonl(folder / "parts" / name, stream=True)
        .shuffle(0)
        .map(corpora.tokenise)
        .pack(length, split=True)
        for name in weights
    }
    return jf.mix(parts, weights, on_exhausted="continue").batch(size, "pad", lanes=4)


def next_leg(folder):
    import orbax.checkpoint as ocp

    from jaxfeed.orbax import Restore, Save

    with ocp.CheckpointManager(folder / "legs") as manager:
        leg = len(manager.all_steps())
        is_last = leg == len(RECIPES)
        with jf.Infeed(recipe(folder, leg)) as feed:
            if leg:
                data = Restore(feed, allow=() if is_last else CHANGES)
                manager.restore(manager.latest_step(), args=ocp.args.Composite(data=data))
            batches = list(map(gathered, itertools.islice(feed, None if is_last else LEG_STEPS)))
            manager.save(feed.step, args=ocp.args.Composite(data=Save(feed)))
            rows = {name: each["rows"] for name, each in feed.stats()["sources"].items()}
            return {"batches": batches, "state": feed.get_state(), "rows": rows}


def grouped(folder, seen=None, bad=None):
    """Two parts in buckets, with windows so small that the hosts agree every few steps."""

    def tokenise(row):
        (set() if seen is None else seen).add(int(row["id"]))
        return {"tokens": corpora.tokenise(row)["tokens"][: 24 // (int(row["id"]) != bad)]}

    def rows(name):
        streamed = jf.read_jsonl(folder / name, stream=True).shuffle(0, window=8)
        return streamed.filter(lambda own: own["id"] % 9 > 0, batched=True).repeat().map(tokenise)

    steps = jf.from_arrays({"tokens": np.arange(99, dtype="i4"), "e": np.arange(99) // 9})
    runs = steps.sliding({"tokens": [-1, 2]}, by="e").map(lambda row: {"tokens": row["tokens"]})
    parts = {
        "a": rows("a").bucket([8, 16, 24], 8, window=16, lanes=4),
        "b": rows("b").bucket([12, 24], max_tokens=200, multiple_of=8, window=32, lanes=2),
        "c": runs.shuffle(0).repeat().batch(16),
    }
    return jf.mix(parts, {"a": 3, "b": 2, "c": 1}).take(60)


def groups(folder):
    """Goes on from a state if there is one. The hosts read ahead by different amounts."""
    plan, host = grouped(folder, seen := set()), jax.process_index()
    seen.clear()
    with jf.Infeed(plan, executor=jf.Threads(host % 2 * 2), prefetch=host * 5) as feed:
        if (folder / "state.json").exists():
            feed.set_state(json.loads((folder / "state.json").read_text()))
        batches = [gathered(batch) for batch in itertools.islice(feed, 9)]
        feed.skip(8)
        state = feed.get_state()
        return {
            "batches": batches + list(map(gathered, feed)),
            "state": state,
            "seen": sorted(seen),
        }


def failing_groups(folder):
    with jf.Infeed(grouped(folder, bad=50)) as feed:
        return [[failure(lambda: list(map(gathered, feed))), feed.step] for _ in range(2)]


def by_range(root):
    """Frames, sound and a picture that each row names by a path, and by a time in it."""

    def decoded(row):
        at = int(row["id"]) % 7 / 10
        return {
            "frames": jf.video.decode("video", size=4, seconds=[at], root=root),
            "sound": jf.audio.decode("sound", 100, seconds=(at, at + 0.2), root=root),
            "height": jf.image.info("picture", root=root)["height"],
        }

    rows = jf.read_jsonl(root / "a", stream=True).shuffle(0, window=8).repeat()
    return rows.map(decoded).batch(8, lanes=2).take(4)


def media(folder):
    with jf.Infeed(by_range(folder), executor=jf.Processes(1)) as feed:
        return list(map(gathered, feed))


BAD_DOCUMENT = 333


def mended(folder, mends):
    def tokenise(row):
        if row["id"] == BAD_DOCUMENT:
            raise jf.DataError("Bad")
        return corpora.tokenise(row)

    web = jf.read_jsonl(folder / "web", stream=True, exclude=mends.get("exclude", ()))
    web = web.shuffle(0, window=16).repeat(3)
    if blocked := mends.get("blocked"):
        web = web.filter(lambda row: row["id"] not in blocked)
    parts = {
        "web": web.map(tokenise, on_error=mends.get("on_error", "raise")),
        "books": jf.read_jsonl(folder / "books", stream=True).map(tokenise),
    }
    packed = {name: rows.pack(32, split=True, window=20) for name, rows in parts.items()}
    return jf.mix(packed, {"web": 3, "books": 1}, on_exhausted="continue").batch(4, "pad", lanes=2)


def mended_leg(folder):
    """Goes on from the last checkpoint, and saves at the last step that every host can reach."""
    import orbax.checkpoint as ocp

    from jaxfeed.orbax import IteratorHandler, Restore, Save

    mends, batches, error = json.loads((folder / "mends.json").read_text()), [], None
    with (
        ocp.CheckpointManager(folder / "run", item_handlers={"data": IteratorHandler()}) as manager,
        jf.Infeed(mended(folder, mends)) as feed,
    ):
        if (step := manager.latest_step()) is not None:
            manager.restore(step, args=ocp.args.Composite(data=Restore(feed, mends["allow"])))
        state = feed.get_state()
        while len(batches) != mends["steps"]:
            error = failure(lambda own=(own := []): own.extend(itertools.islice(feed, 1)))
            if not multihost_utils.process_allgather(np.array(len(own))).all():
                break
            batches.append(gathered(own[0]))
            state = feed.get_state()
    with jf.Infeed(mended(folder, mends)) as feed, ocp.CheckpointManager(folder / "run") as manager:
        feed.set_state(state)
        manager.save(feed.step, args=ocp.args.Composite(data=Save(feed)))
    return {"batches": batches, "state": state, "error": error}


def uneven_lanes(remainder, sizes):
    rows = jf.from_shards(
        range(len(sizes)), lambda n: ({"id": n * 1000 + i} for i in range(sizes[n]))
    )
    return rows.batch(16, remainder, lanes=8)


UNEVEN = [[90, 1, 0, 7, 3, 3, 20, 5, 11], [30, 5], [41], [6] * 8]


def ending_lanes(folder):
    def run(remainder, sizes):
        with jf.Infeed(uneven_lanes(remainder, sizes)) as feed:
            feed.skip(1)
            return [list(map(gathered, feed)), feed.stats()["cut_short"], feed.get_state()]

    return [run(remainder, sizes) for remainder in ("pad", "drop") for sizes in UNEVEN]


def lone_get_state(folder):
    with jf.Infeed(in_lanes(folder), timeout=60) as feed:
        next(feed)
        feed._hosts._timeout = 0.5  # only now, since the hosts may have started far apart
        found = failure(feed.get_state) if jax.process_index() == 0 else None
        feed._hosts._timeout = 60
        gathered(next(feed))
        return [found, feed.get_state()["step"]]


def two_feeds(folder):
    """Returns, for each of two feeds at one step, whether its state is its own plan's."""
    plans = [in_lanes(folder), jf.from_shards(range(8), range).repeat().batch(8, lanes=4)]
    with jf.Infeed(plans[0]) as first, jf.Infeed(plans[1]) as second:
        found = []
        for feed, plan in zip((first, second), plans):
            with iter(plan) as alone:
                feed.skip(3), alone.skip(3)
                found.append(feed.get_state() == alone.get_state())
        return found


def warnings(batches, sharding=None):
    logging.getLogger("jaxfeed").addHandler(handler := logging.handlers.BufferingHandler(9))
    with jf.Infeed(batches, sharding) as feed:
        next(feed)
        feed.set_state(feed.get_state())
        next(feed)
    return [record.getMessage() for record in handler.buffer]


def whole_fields(folder):
    plan = jf.zip({"a": jf.arange(99), "b": jf.arange(99)}).repeat().batch(8, lanes=4)
    return [warnings(plan, {"a": over("data"), "b": over()}), warnings(plan, over("data", None))]


def repeated_work(folder):
    rows = jf.zip({"id": jf.arange(99)}).repeat().map(corpora.tokenise)
    plans = rows.pack(32).batch(8), rows.pack(32).batch(8, lanes=4), rows.padded_batch(8, 32)
    return list(map(warnings, plans))


def absent(folder):
    if jax.process_index():
        return None
    return failure(lambda: next(jf.Infeed(jf.arange(8).batch(8), timeout=0.5)))


if __name__ == "__main__":
    folder, names, devices, *place = sys.argv[1:]
    address, hosts, host = (flag.partition("=")[2] for flag in place)
    jax.config.update("jax_num_cpu_devices", int(devices))
    jax.distributed.initialize(address, int(hosts), int(host), coordinator_bind_address=address)
    findings = {name: globals()[name](pathlib.Path(folder)) for name in names.split(",")}
    pathlib.Path(folder, f"{hosts}-{host}.json").write_text(json.dumps(findings))
