"""Real outputs of TensorFlow 2.22. Where a case lists a wart, the better behaviour is expected."""

import json
import math
import pathlib
import warnings

import numpy as np
import pytest

import jaxfeed as jf

CASES = json.loads(pathlib.Path(__file__).with_name("tf_cases.json").read_text())
ERRORS = {
    "invalid_argument": jf.SpecError,
    "incompatible_spec": jf.SpecError,
    "too_long": jf.SpecError,
    "closed": jf.ClosedError,
    "exhausted": jf.ExhaustedError,
    "timeout": TimeoutError,
}
RANK_SIX = {"dtype": "int32", "shape": [1] * 6, "data": [1]}
MENDED = {  # case: {step: what it gives instead}
    "queue_close_twice": {1: {"value": None}},
    "queue_timeout_loses_rows": {3: {"value": 2}},
    "queue_enqueue_many_partial": {0: {"error": {"kind": "timeout", "enqueued": 2}}},
    "queue_rank_five": {1: {"value": [RANK_SIX]}},
}


def cases(*operations):
    chosen = [case for case in CASES["cases"] if case["op"] in operations]
    return pytest.mark.parametrize("case", chosen, ids=[case["id"] for case in chosen])


def array(described):
    if described["dtype"] == "string":
        encoded = np.char.encode(np.array(described["data"], str))
        return encoded.astype(object).reshape(described["shape"])
    return np.array(described["data"], described["dtype"]).reshape(described["shape"])


def element(described):
    return tuple(map(array, described))


def spec(described):
    return tuple(
        jf.Spec(d["shape"], bytes if d["dtype"] == "string" else d["dtype"]) for d in described
    )


def assert_same(found, described):
    for leaf, expected in zip(found, element(described), strict=True):
        assert (leaf.dtype, leaf.shape) == (expected.dtype, expected.shape)
        assert leaf.tolist() == expected.tolist()


def test_every_case_and_wart_is_covered():
    assert {case["op"] for case in CASES["cases"]} == {"padding_queue", *BUILDERS}
    assert {case["id"] for case in CASES["cases"] if case["wart"]} == set(MENDED)


def call(queue, step):
    name = step["call"]
    if name in ("size", "is_closed"):
        return len(queue) if name == "size" else queue.closed
    if name == "close":
        return queue.close(step.get("cancel_pending_enqueues", False))
    arguments = [element(step["value"])] if "value" in step else [step["n"]] if "n" in step else []
    return getattr(queue, name)(*arguments, timeout=step.get("timeout_ms", 30_000) / 1000)


@cases("padding_queue")
def test_queue(case):
    if case["error"]:
        with pytest.raises(ERRORS[case["error"]["kind"]]):
            jf.PaddingQueue(case["args"]["capacity"], spec(case["args"]["spec"]))
        return
    queue = jf.PaddingQueue(case["args"]["capacity"], spec(case["args"]["spec"]))
    outcomes = dict(enumerate(case["expected"]["steps"])) | MENDED.get(case["id"], {})
    for step, outcome in zip(case["inputs"], outcomes.values(), strict=True):
        if "error" in outcome:
            with pytest.raises(ERRORS[outcome["error"]["kind"]]) as raised:
                call(queue, step)
            if "enqueued" in outcome["error"]:
                assert raised.value.enqueued == 2 and "2 of 3 rows" in str(raised.value)
        elif isinstance(outcome["value"], list):
            assert_same(call(queue, step), outcome["value"])
        else:
            assert call(queue, step) == outcome["value"]


def concatenate(case):
    parts = []
    for part in case["inputs"]:
        ds = jf.from_source(list(map(element, part["elements"])), spec(part["spec"]))
        lengths = {"known": ds, "unknown": ds.filter(lambda _: True)}
        parts.append(lengths[part["length"]] if part["length"] in lengths else ds.repeat())
    with warnings.catch_warnings(action="ignore"):
        return jf.concatenate(parts)


def padded_batch(case):
    given = case["args"]
    fills = [v.encode() if isinstance(v, str) else v for v in given.get("padding_values", [])]
    return jf.from_source(list(map(element, case["inputs"])), spec(given["spec"])).padded_batch(
        given["batch_size"],
        pad_to=tuple(given["padded_shapes"]) if "padded_shapes" in given else None,
        fill=tuple(fills) or 0,
        remainder="drop" if given.get("drop_remainder") else "keep",
    )


def interleave(case):
    parts = [
        jf.from_arrays((np.array(part, "i4"),)).filter(lambda _: True) for part in case["inputs"]
    ]
    return jf.interleave(parts, **case["args"])


BUILDERS = {build.__name__: build for build in (concatenate, padded_batch, interleave)}


@cases(*BUILDERS)
def test_dataset(case):
    error, expected = case["error"], case["expected"]
    if error and error["when"] == "build":
        with pytest.raises(ERRORS[error["kind"]]):
            BUILDERS[case["op"]](case)
        return
    plan = BUILDERS[case["op"]](case)
    count = expected["cardinality"]
    assert plan.cardinality == {"infinite": math.inf, "unknown": None}.get(count, count)
    assert plan.spec == spec(expected["spec"])
    with iter(plan.take(case["args"]["take"]) if "take" in case["args"] else plan) as items:
        for described in expected["elements"]:
            assert_same(next(items), described)
        with pytest.raises(ERRORS[error["kind"]] if error else StopIteration):
            next(items)
