"""The configs that tokenise text, without the model."""

import importlib
import json

import jax
import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

import jaxfeed as jf
from jaxfeed.storage.compression import zstd
from tests.support import ROOT, listed, run_python, take


@pytest.fixture
def configured(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "configs")

    def configured(name, **settings):
        config = importlib.import_module(name).get_config()
        config.update({"length": 15, "batch_size": 8} | settings)
        return config

    return configured


def write(folder, text, key="text"):
    folder.mkdir()
    for shard in range(2):
        lines = (json.dumps({key: text, "url": shard}) + "\n") * 50
        (folder / f"{shard}.jsonl.zst").write_bytes(zstd.compress(lines.encode()))
    return folder


def test_the_default_tokens_are_the_bytes_of_the_text(configured, tmp_path):
    text = "".join(map(chr, range(0x800))) + "漢😀"
    config = configured("shards", data=str(write(tmp_path / "a", text, "body")), field="body")
    assert take(config.make_rows(config, tmp_path), 1) == [{"tokens": list(text.encode())}]


@pytest.mark.parametrize("name", ["text", "shards"])
def test_a_tokenizer_gives_the_tokens_and_sizes_the_model(configured, tmp_path, name):
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "one": 1, "two": 2, "<end>": 3}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(path := tmp_path / "tokenizer.json"))
    (tmp_path / "a.txt").write_text("one two one\n\n" * 9)
    data = tmp_path / "a.txt" if name == "text" else write(tmp_path / "a", "one two one")
    config = configured(name, data=str(data), tokenizer=str(path), eos="<end>")
    (batch,) = take(config.make_batches(config, tmp_path), 1)
    assert batch["tokens"] == [[1, 2, 1, 3] * 4] * 8
    assert (
        jax.eval_shape(lambda: config.init(jax.random.key(0), **config.model))["embed"].shape[0]
        == 4
    )


def test_the_weights_count_tokens_of_raw_and_saved_sources(configured, tmp_path):
    long, short = write(tmp_path / "long ones", "a" * 300), write(tmp_path / "short", "bb")
    flags = ["--config=configs/shards.py", f"--config.data={short}", f"--output={tmp_path}/saved"]
    assert run_python("-m", "jaxfeed", "save", *flags).returncode == 0
    assert listed(jf.load(tmp_path / "saved")) == [{"tokens": list(b"bb")}] * 100
    config = configured(
        "shards", sources=f"a='{long}'", saved=f"b={tmp_path}/saved", weights="a=1 b=3", lanes=2
    )
    tokens = np.array([b["tokens"] for b in take(config.make_batches(config, tmp_path), 4)])
    assert (tokens == ord("a")).mean() == 0.25 and (tokens == ord("b")).mean() == 0.75


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"sources": "corpus"}, "NAME=VALUE"),
        ({"sources": "a='b"}, "NAME=VALUE"),
        ({"saved": "data=b"}, r"\['data'\] appear twice"),
        ({"weights": "data=1,code=2"}, "Put spaces between"),
        ({"weights": "web=1"}, r"the weights name \['web'\]"),
        ({"field": "body"}, "body"),
        ({"tokenizer": "missing.json"}, "'missing.json' cannot be loaded"),
        ({"eos": "<end>"}, "'<end>' is not a token"),
        ({"lanes": 3}, "does not divide"),
    ],
)
def test_a_mistaken_setting_is_named(configured, tmp_path, settings, words):
    config = configured("shards", data=str(write(tmp_path / "a", "text")), **settings)
    with pytest.raises(jf.Error, match=words):
        config.make_batches(config, tmp_path)


def test_a_save_takes_one_source(configured, tmp_path):
    config = configured("shards", sources="a=web b=code")
    with pytest.raises(jf.SpecError, match=r"\['a', 'b'\], but a save holds one"):
        config.make_rows(config, tmp_path)


def test_tokens_that_another_tokenizer_saved_are_refused(configured, tmp_path):
    saving = configured("shards", data=str(write(tmp_path / "a", "one")))
    saving.make_rows(saving, tmp_path).save(tmp_path / "saved")
    Tokenizer(models.WordLevel({"?": 0, "one": 1}, "?")).save(str(path := tmp_path / "other.json"))
    config = configured("shards", saved=f"a={tmp_path}/saved", tokenizer=str(path))
    with pytest.raises(jf.SpecError, match="saved with another tokenizer"):
        config.make_batches(config, tmp_path)
