"""Text for language models: tokenising it, packing it by best fit, and mixing many packed parts."""

import functools
import itertools
import json
import pathlib
import sysconfig
from collections.abc import Iterator
from typing import Any

import numpy as np

import jaxfeed as jf
from bench import peers, variable
from bench.cells import PER_CPU_SECOND, Cell, Goal, Workload, throughput, write_once

MODEL, END = "openai-community/gpt2", 50256
_LENGTH, _BATCH, _DOCUMENT, _SHARDS = 1024, 32, 3000, 4


def _write(folder: pathlib.Path) -> None:
    """The text is Python's standard library, in documents of 3,000 characters."""

    def write(path: pathlib.Path) -> None:
        sources = sorted(pathlib.Path(sysconfig.get_path("stdlib")).glob("*.py"))
        text = "".join(source.read_text(errors="replace") for source in sources) * 4
        lines = [
            json.dumps({"text": text[at : at + _DOCUMENT]}) + "\n"
            for at in range(0, len(text), _DOCUMENT)
        ]
        path.mkdir()
        for shard in range(_SHARDS):
            (path / f"{shard}.jsonl").write_text("".join(lines[shard::_SHARDS]))

    write_once(folder / "documents", write)


def _files(folder: pathlib.Path) -> list[str]:
    return sorted(map(str, (folder / "documents").iterdir()))


def _texts(folder: pathlib.Path) -> list[str]:
    lines = (
        line for path in _files(folder) for line in pathlib.Path(path).read_text().splitlines()
    )
    return [json.loads(line)["text"] for line in lines]


@functools.cache
def _tokenizer() -> Any:
    import tokenizers

    return tokenizers.Tokenizer.from_pretrained(MODEL).compile()


def encode(texts: list[str]) -> list[Any]:
    encodings = _tokenizer().encode_batch(texts, add_special_tokens=False)
    return [np.from_dlpack(each.ids_dlpack) for each in encodings]


def _jaxfeed(folder: pathlib.Path, stream: Any, lanes: int | None = None) -> Iterator[Any]:
    rows = jf.read_jsonl(_files(folder), ["text"], stream=stream).repeat()
    packed = rows.map(jf.text.tokenize(MODEL, eos=END)).pack(_LENGTH, split=True)
    return ((batch["tokens"],) for batch in packed.batch(_BATCH, lanes=lanes))


def _limit(folder: pathlib.Path) -> Iterator[Any]:
    """The texts are in memory, and the rows are only counted."""
    texts = _texts(folder)
    for start in itertools.cycle(range(0, len(texts), 256)):
        tokens = sum(map(len, encode(texts[start : start + 256])))
        yield (np.empty((round(tokens / _LENGTH), 1)),)


def _packed_by_hand(texts: list[str]) -> Any:
    tokens = np.concatenate([part for ids in encode(texts) for part in (ids, [END])], dtype="i4")
    return tokens[: len(tokens) // _LENGTH * _LENGTH].reshape(-1, _LENGTH)


def _grain(folder: pathlib.Path) -> Iterator[Any]:
    import grain

    lines = [
        line for path in _files(folder) for line in pathlib.Path(path).read_bytes().splitlines()
    ]
    rows = grain.MapDataset.source(lines).repeat()
    rows = rows.map(lambda line: {"x": np.append(encode([json.loads(line)["text"]])[0], END)})
    packed = grain.experimental.ConcatThenSplitIterDataset(
        peers.grain_unthreaded(rows), length_struct={"x": _LENGTH}
    )
    return ((batch["x"],) for batch in packed.batch(_BATCH))


def _hugging_face(folder: pathlib.Path) -> Iterator[Any]:
    """It cuts each 256 documents into rows by hand, and makes no segment ids or positions."""
    from datasets.packaged_modules.json.json import Json

    builder = Json(data_files={"train": _files(folder)}, cache_dir=str(folder / "hugging-face"))
    while True:
        for batch in builder.as_streaming_dataset("train").iter(256):
            yield (_packed_by_hand(batch["text"]),)


def _zephon(folder: pathlib.Path) -> Iterator[Any]:
    """Its own tokenize needs transformers, and so the slower tokenizers 0.x."""
    import zephon
    from zephon import io, work

    dataset = io.Dataset.from_path("train", str(folder / "documents"))
    while True:
        mixture = work.MixtureSpec({"train": 1.0})
        source = work.StaticMixtureWorkSource([dataset], mixture, chunk_size=1024, seed=0)
        for batch in zephon.Pipeline(source).batch(microbatch_size=256):
            yield (_packed_by_hand([record.payload["text"] for record in batch.records]),)


def _best_fit(folder: pathlib.Path) -> Iterator[Any]:
    rows = jf.from_arrays({"x": variable.Sequences(folder).column()}).shuffle(0).repeat()
    return ((batch["x"],) for batch in rows.pack(variable.ROW, fit="best").batch(_BATCH))


def _grain_best_fit(folder: pathlib.Path, bins: int) -> Iterator[Any]:
    import grain

    rows = grain.MapDataset.source(variable.Sequences(folder)).shuffle(0).repeat()
    packed = grain.experimental.BestFitPackIterDataset(
        peers.grain_unthreaded(rows.map(lambda x: {"x": x})),
        length_struct={"x": variable.ROW},
        num_packing_bins=bins,
    )
    return ((batch["x"],) for batch in packed.batch(_BATCH))


def _packed_parts(folder: pathlib.Path, count: int) -> Iterator[Any]:
    rows = jf.from_arrays({"x": variable.Sequences(folder).column()})
    parts = [rows.shuffle(n).repeat().pack(variable.ROW) for n in range(count)]
    return ((batch["x"],) for batch in jf.mix(parts, [1] * count).batch(_BATCH))


def _cell(library: str, setting: str, module: str, pipeline: Any, **options: Any) -> Cell:
    return throughput(
        library,
        setting,
        module,
        functools.partial(pipeline, **options),
        padded=pipeline in (_best_fit, _grain_best_fit),
    )


WORKLOADS = {
    "text": Workload(
        "JSON Lines to packed rows of 1,024 GPT-2 tokens, in batches of 32",
        "rows/s",
        [
            _cell("jaxfeed", "defaults", "tokenizers", _jaxfeed, stream=False),
            _cell("jaxfeed", "stream=True", "tokenizers", _jaxfeed, stream=True),
            _cell("jaxfeed", "stream=True, lanes=4", "tokenizers", _jaxfeed, stream=True, lanes=4),
            _cell("limit", "the tokenizer alone", "tokenizers", _limit),
            _cell("Grain", "lines in memory, no threads", "grain", _grain),
            _cell("datasets", "streaming, packed by hand", "datasets", _hugging_face),
            _cell("Zephon", "packed by hand", "zephon", _zephon),
        ],
        [
            Goal(0.7, "limit", PER_CPU_SECOND),
            *(Goal(1, peer) for peer in ("Grain", "datasets", "Zephon")),
        ],
        _write,
    ),
    "best-fit": Workload(
        'the sequences packed into rows of 2,048 with fit="best"',
        "rows/s",
        [
            _cell("jaxfeed", "defaults", "jaxfeed", _best_fit),
            *(
                _cell("Grain", f"best fit, {n} bins", "grain", _grain_best_fit, bins=n)
                for n in (32, 256)
            ),
        ],
        [Goal(30, "Grain"), Goal(1, "Grain", "real %")],
        variable.write,
    ),
    "packed-parts": Workload(
        "a mix of packed parts, which should stay within 1 GiB",
        "rows/s",
        [_cell("jaxfeed", f"{n} parts", "jaxfeed", _packed_parts, count=n) for n in (500, 10)],
        [],
        variable.write,
    ),
}
