"""A language model on a mix of corpora, streamed from `.jsonl.zst` shards, on any number of hosts.

    python scripts/train.py --config=configs/shards.py \\
        --config.sources="web=s3://corpora/web code=s3://corpora/code" \\
        --config.weights="web=0.7 code=0.3"

With no data, it writes two small corpora of its own, named "code" and "prose".
"""

import json
import pathlib
import pydoc_data.topics
import shlex
from collections.abc import Callable
from typing import Any

import fsspec
import ml_collections
import pyarrow as pa
from training import corpus, defaults, tokenizing

import jaxfeed as jf

_SAMPLE_SHARDS = 8


def get_config() -> ml_collections.ConfigDict:
    config = defaults.config(make_batches)  # `data` is one more source, with the name "data"
    tokenizing.add_settings(config)
    config.sources = ""  # "NAME=PATH NAME=PATH": a folder, a pattern or a URL for each
    config.saved = ""  # the same, for sources that `jaxfeed save` has tokenised
    config.weights = ""  # "NAME=WEIGHT NAME=WEIGHT", in tokens; by default, all the same
    config.field = "text"  # the JSON key that holds a document
    config.lanes = 8  # the most hosts that the run may have; it must divide the batch size
    config.make_rows = make_rows
    return config


def make_batches(config: ml_collections.ConfigDict, scratch: pathlib.Path) -> jf.Batches:
    raw, saved = _sources(config, scratch)
    tokenize = tokenizing.function(config)
    documents: dict[str, jf.Dataset | jf.Stream] = {
        name: _texts(config, path).shuffle(config.seed).repeat().map(tokenize)
        for name, path in raw.items()
    }
    for path in saved.values():
        _check_tokenizer(path, tokenize)
    documents |= {name: jf.load(path).shuffle(config.seed).repeat() for name, path in saved.items()}
    # Packing before the mix makes the weights count tokens, and lets a source go at any step.
    parts = {name: rows.pack(config.length + 1, split=True) for name, rows in documents.items()}
    mixed = jf.mix(parts, _weights(config) or dict.fromkeys(parts, 1), config.seed)
    return mixed.batch(config.batch_size, lanes=config.lanes)


def make_rows(config: ml_collections.ConfigDict, scratch: pathlib.Path) -> jf.Stream:
    """Returns one source's tokenised documents, for `jaxfeed save`."""
    raw, saved = _sources(config, scratch)
    if saved or (len(raw) > 1 and config.sources):
        raise jf.SpecError(
            f"The config has the sources {sorted(raw | saved)}, but a save holds one, so that it "
            "can have a weight of its own. Pass its shards alone, as --config.data=PATH."
        )
    return _texts(config, next(iter(raw.values()))).map(tokenizing.function(config))


def _texts(config: ml_collections.ConfigDict, path: str) -> jf.Stream:
    field = config.field
    rows = jf.read_jsonl(path, [field], stream=True)
    return rows if field == "text" else rows.map(lambda rows: {"text": rows[field]}, batched=True)


def _check_tokenizer(path: str, tokenize: Callable[[Any], Any]) -> None:
    """A save's description holds the digest of its versions, of which the tokenizer's is one."""
    jf.load(path)  # says what is wrong with a path that holds no save
    with fsspec.open(f"{path}/saved.json") as file:
        saved = json.load(file)["digests"]["versions"]
    with jf.from_arrays([""]).map(tokenize).batch(1).iterate() as trial:
        if trial.get_state()["digests"]["versions"] != saved:
            raise jf.SpecError(
                f"{path!r} was saved with another tokenizer or end token. Pass the "
                "--config.tokenizer that it was saved with, or save it again."
            )


def _sources(
    config: ml_collections.ConfigDict, scratch: pathlib.Path
) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the paths of the raw sources and of the saved ones, by name."""
    raw, saved = _pairs(config, "sources"), _pairs(config, "saved")
    raw += [("data", config.data)] if config.data else []
    _refuse_repeats(raw + saved, "--config.sources, .saved and .data")
    return dict(raw) if raw or saved else _write_samples(scratch, config.field), dict(saved)


def _weights(config: ml_collections.ConfigDict) -> dict[str, float]:
    _refuse_repeats(pairs := _pairs(config, "weights"), "--config.weights")
    try:
        return {name: float(weight) for name, weight in pairs}
    except ValueError:
        raise jf.SpecError(
            f"--config.weights={config.weights!r} has a weight that is no number. Put spaces "
            'between the entries, as in "web=0.7 code=0.3".'
        ) from None


def _pairs(config: ml_collections.ConfigDict, setting: str) -> list[tuple[str, str]]:
    try:
        pairs = [word.partition("=")[::2] for word in shlex.split(config[setting])]
    except ValueError:  # a quote that is not closed
        pairs = [("", "")]
    if not all(name and value for name, value in pairs):
        raise jf.SpecError(
            f'--config.{setting}={config[setting]!r} is not of the form "NAME=VALUE NAME=VALUE". '
            "Name each entry, and quote a value that has spaces."
        )
    return pairs


def _refuse_repeats(pairs: list[tuple[str, str]], where: str) -> None:
    names = [name for name, _ in pairs]
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise jf.SpecError(f"{repeated} appear twice in {where}. Use each name once.")


def _write_samples(scratch: pathlib.Path, field: str) -> dict[str, str]:
    """Writes Python's standard library and its reference manual as shards of paragraphs."""
    manual = "\n\n".join(pydoc_data.topics.topics.values())
    texts = {"code": list(corpus.paragraphs("")), "prose": manual.split("\n\n")}
    for name, paragraphs in texts.items():
        (scratch / name).mkdir()
        for number in range(_SAMPLE_SHARDS):
            lines = (
                json.dumps({field: each}) + "\n" for each in paragraphs[number::_SAMPLE_SHARDS]
            )
            with pa.output_stream(scratch / name / f"{number}.jsonl.zst") as shard:
                shard.write("".join(lines).encode())
    return {name: str(scratch / name) for name in texts}
