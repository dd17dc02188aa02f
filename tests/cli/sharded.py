"""A config that reads the shards of `tests.streams.corpora`, from a subfolder for each part."""

import ml_collections

import jaxfeed as jf


def get_config():
    makers = {"make_batches": make_batches, "make_rows": make_rows}
    return ml_collections.ConfigDict({"data": "", "weight": 3, "kind": "shards", **makers})


def make_batches(config, scratch=None):
    web = jf.read_jsonl(f"{config.data}/web", stream=True).shuffle(0, window=16)
    parts = {"web": web.repeat(), "code": jf.read_jsonl(f"{config.data}/code").repeat()}
    return jf.mix(parts, {"web": config.weight, "code": 1}).batch(4)


def make_rows(config, scratch=None):
    rows = jf.read_jsonl(f"{config.data}/web", stream=True).map(lambda row: row["id"] ** 2)
    kinds = {"shards": rows, "shuffled": rows.shuffle(0), "batches": rows.batch(2)}
    return kinds[config.kind]
