"""Real `jax.distributed` processes on loopback. `on_each_host.py` is what they run."""

import collections
import itertools
import json
import re

import numpy as np
import pytest

import jaxfeed as jf
from tests.audio.test_stretches import recording
from tests.formats.writing import encoded, picture
from tests.infeed import on_each_host
from tests.streams import corpora
from tests.support import listed, run_python, take
from tests.video.test_video import video

pytestmark = pytest.mark.slow


def run(folder, hosts, devices, names):
    script = "tests/infeed/on_each_host.py"
    done = run_python(
        "scripts/launch.py", f"--processes={hosts}", "--", script, folder, names, devices
    )
    assert done.returncode == 0, done.stderr
    found = [json.loads((folder / f"{hosts}-{host}.json").read_text()) for host in range(hosts)]
    return {name: [each[name] for each in found] for name in names.split(",")}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("hosts")


@pytest.fixture(scope="module")
def four(folder):
    return run(folder, 4, 2, "save,evaluate,buckets,meshes,item_shapes,live,differences,absent")


@pytest.mark.timeout(300)
def test_a_mixed_packed_run_resumes_on_any_number_of_hosts(four, folder):
    unbroken = listed(on_each_host.mixed_and_packed())
    state = four["save"][0]["state"]
    assert four["save"] == [{"batches": unbroken, "state": state}] * 4
    assert len(json.dumps(state)) < 1000
    assert on_each_host.resume(folder) == unbroken[7:]
    assert on_each_host.resume_with_orbax(folder) == [unbroken[7:]] * 2
    two = run(folder, 2, 4, "resume_with_orbax,resume_another_plan")
    assert two["resume_with_orbax"] == [[unbroken[7:]] * 2] * 2
    assert all("saved from another plan" in error for error in two["resume_another_plan"])
    assert run(folder, 8, 1, "resume")["resume"] == [unbroken[7:]] * 8


@pytest.fixture(scope="module")
def lanes(folder):
    corpora.write(folder / "corpus", [2000] * 16)
    names = "save_lanes,ending_lanes,lone_get_state,two_feeds,repeated_work,whole_fields"
    return run(folder, 4, 2, names)


@pytest.mark.timeout(300)
def test_lanes_resume_on_any_number_of_hosts(lanes, folder):
    with iter(on_each_host.in_lanes(folder)) as local:
        unbroken, state = take(local, 7), local.get_state()
        unbroken += listed(local)
    assert all(each["batches"] == unbroken[2:] for each in lanes["save_lanes"])
    assert all(each["state"] == state for each in lanes["save_lanes"])
    assert len(json.dumps(state)) < 1000 + 8 * 150
    assert on_each_host.resume_lanes(folder) == unbroken[7:]
    for hosts in (2, 8):
        assert (
            run(folder, hosts, 8 // hosts, "resume_lanes")["resume_lanes"] == [unbroken[7:]] * hosts
        )


@pytest.mark.timeout(600)
def test_the_recipe_changes_three_times_on_other_numbers_of_hosts(tmp_path):
    for number, name in enumerate("abc"):
        corpora.write(tmp_path / "parts" / name, [200, 50, 300, 150, 300], 1 + 1000 * number)
    tokens, state = [], None
    for leg, hosts in enumerate([2, 4, 1, 8, 2]):
        found = run(tmp_path, hosts, 8 // hosts, "next_leg")["next_leg"]
        with iter(on_each_host.recipe(tmp_path, leg)) as local:
            if leg:
                local.set_state(state, on_each_host.CHANGES if leg < 4 else ())
            batches = take(local, on_each_host.LEG_STEPS if leg < 4 else None)
            state, sources = local.get_state(), local.stats()["sources"]
        assert all(each["batches"] == batches and each["state"] == state for each in found)
        rows = sum((collections.Counter(each["rows"]) for each in found), collections.Counter())
        copies = max(hosts // 4, 1)  # of each of the 4 lanes
        assert rows == {name: copies * each["rows"] for name, each in sources.items()}
        tokens += [token for batch in batches for row in batch["tokens"] for token in row if token]
    assert sorted(tokens) == np.concatenate(list(map(corpora.tokens_of, range(1, 3001)))).tolist()


def test_each_document_is_tokenised_on_one_host(lanes):
    seen = [document for each in lanes["save_lanes"] for document in each["seen"]]
    assert len(seen) == len(set(seen)) > 500


def test_a_replicated_field_that_costs_every_lane_is_reported(lanes):
    for (warning,), with_one_sharding in lanes["whole_fields"]:
        assert 'all 4 lanes, because each needs every row of batch["b"]' in warning
        assert not with_one_sharding


def test_lanes_end_together(lanes):
    expected = []
    for remainder, sizes in itertools.product(("pad", "drop"), on_each_host.UNEVEN):
        with iter(on_each_host.uneven_lanes(remainder, sizes)) as local:
            expected.append([listed(local)[1:], local.stats()["cut_short"], local.get_state()])
    assert lanes["ending_lanes"] == [expected] * 4


def test_get_state_on_one_host_alone_raises_and_says_why(lanes):
    (error, _), *_ = lanes["lone_get_state"]
    assert error.startswith("TimeoutError: get_state() at step 1 waited 0.5 s for hosts 1, 2, 3")
    assert "every host must call" in error and {step for _, step in lanes["lone_get_state"]} == {2}


def test_two_feeds_at_the_same_step_keep_their_own_states(lanes):
    assert lanes["two_feeds"] == [[True, True]] * 4


def test_computing_other_hosts_rows_warns_once(lanes):
    for (warning,), with_lanes, shared in lanes["repeated_work"]:
        assert "lanes=" in warning and not with_lanes and not shared


def test_an_evaluation_is_exact_in_one_shape(four):
    for found in four["evaluate"]:
        assert found["many"] == [32, 1003, sum(range(1003)), [[32]]]
        assert found["few"] == [1, 3, 18, [[32]]]
        assert found["reads"] <= 1.1 * 1003 / 4


def test_hosts_agree_on_each_buckets_shape(four):
    expected = [[list(b["tokens"].shape), b["tokens"].sum()] for b in on_each_host.bucketed()]
    assert four["buckets"] == [{"steps": expected, "compilations": 6}] * 4


def test_any_mesh_gets_its_rows_and_each_is_read_once(four):
    everything = list(range(16))
    for host, found in enumerate(four["meshes"]):
        assert all(each["right"] for each in found.values())
        assert found["model axis across hosts"]["reads"] == everything[host // 2 :: 2]
        places = [[5, 0, 3, 6, 1, 7, 2, 4].index(device) for device in (2 * host, 2 * host + 1)]
        assert found["any order"]["reads"] == [row for row in everything if row % 8 in places]
        for name in ("replicated", "by field", "every host on the model axis"):
            assert found[name]["reads"] == everything


def test_host_fields_stacks_and_work_on_the_device(four):
    for host, found in enumerate(four["item_shapes"]):
        assert found["shared"] == found["whole"] == [[str(2 * host), str(2 * host + 1)], [2]]
        assert found["stacks"]
        assert found["on_device"] == np.arange(64).reshape(8, 8).tolist()


def test_live_inputs_end_together(four):
    for host, found in enumerate(four["live"]):
        assert found["shard"] == [host // 2, 2] and found["default shard"] == [host, 4]
        assert found["local"] == [[n, n + 1, n + 2, n + 3] for n in (0, 10, 20)]
        assert found["shape"] == [4] and found["dropped"] == host // 2
        assert found["generator"] == [[0, 1, 10, 11], [2, 3, 12, 13]]
        assert found["whole"] == [list(range(8))] * 2 and found["one empty"] == []


@pytest.mark.parametrize(
    ("group", "name", "words"),
    [
        ("live", "uneven", "has ended on hosts 0, 1, but other hosts have more"),
        ("differences", "code", "the code of the plan's functions"),
        ("live", "unsaid", "Pass local=True"),
        ("live", "on a plan", "is for live inputs"),
        ("live", "not whole", "values of batch, which each must supply whole"),
        ("live", "not replicas", "of which they hold part 0 of 2"),
        ("live", "short", "must supply the same shapes"),
        ("differences", "seed", 'the "seeds" digest (a seed)'),
        ("differences", "seed", "on hosts 0, 1, 3, but"),
        ("differences", "files", '"files" digest'),
        ("differences", "values", '"data" digest'),
        ("differences", "empty", '"lengths" digest'),
        ("differences", "sharding", "the sharding of batch"),
        ("differences", "step", "the step: 2 on hosts 0, 1, 3, but 3 on host 2"),
        ("differences", "stream step", "the step: 2 on hosts 0, 1, 3, but 3 on host 2"),
        ("differences", "unreadable", "ZeroDivisionError"),
        ("differences", "state", '"seeds" digest differs'),
        ("differences", "state on host 0", '"seeds" digest differs'),
    ],
)
def test_every_host_names_the_difference(four, group, name, words):
    for found in four[group]:
        assert words in found[name]


def test_a_failing_live_input_stops_every_host(four):
    errors = [found["failing"] for found in four["live"]]
    assert errors.pop(1).startswith("ClosedError")
    assert all("failed on host 1" in error for error in errors)


def test_a_host_does_not_move_past_an_error_alone(four):
    assert four["differences"][2]["failing"] == [True, True, 1]


def test_waiting_for_absent_hosts_ends(four):
    assert four["absent"][0].startswith("TimeoutError: hosts 1, 2, 3 did not start")


def test_one_host_has_every_row():
    assert (
        jf.host_shard() == jf.host_shard({"x": on_each_host.over("data"), "s": jf.HOST}) == (0, 1)
    )
    assert len(list(jf.Infeed([np.zeros(8)], local=True))) == 1


@pytest.mark.timeout(600)
def test_a_long_run_is_inspected_and_mended_on_two_hosts_and_ends_on_one(tmp_path):
    corpora.write(tmp_path / "web", [200] * 6)
    corpora.write(tmp_path / "books", [150] * 2, 5000)
    mends, batches = {"allow": []}, []

    def leg(hosts=2, steps=4, **more):
        mends.update(more, steps=steps)
        (tmp_path / "mends.json").write_text(json.dumps(mends))
        first, *others = run(tmp_path, hosts, 4 // hosts, "mended_leg")["mended_leg"]
        assert all(each["batches"] == first["batches"] for each in others)
        batches.extend(first["batches"])
        return first["state"], " ".join(each["error"] or "" for each in [first, *others])

    state, error = leg(steps=200)
    assert state["step"] and 'on_error="skip"' in error and "00001.jsonl.zst" in error
    earlier, _ = leg(on_error="skip", allow=re.findall(r'allow=\{"(functions)"\}', error))
    leg(allow=[])

    rows = on_each_host.mended(tmp_path, mends).source_rows(len(batches) - 1, earlier)
    tokens = np.ravel(batches[-1]["tokens"])
    assert {int(row.read()["id"]) for row in rows} == set(
        tokens[tokens > 0] // corpora.PER_DOCUMENT
    )
    shard = next(row.path for row in rows if row.part == "web" and "00001" not in row.path)
    dropped = {int(row["id"]) for row in jf.read_jsonl(shard)}
    leg(exclude=[shard], allow=["shards"])
    leg(blocked=(blocked := list(range(0, 1200, 10))), allow=["functions"])
    (tmp_path / "web/00006.jsonl.zst").write_bytes(corpora.shard_bytes(range(1200, 1400)))
    leg(allow=["shards"])
    assert leg(hosts=1, steps=None, allow=[])[1] == ""

    found = corpora.documents(batches)
    lessened = {*dropped, *blocked, on_each_host.BAD_DOCUMENT}
    expected = dict.fromkeys(set(range(1200)) - lessened, 3)
    # The new shard came in the second epoch, so it joins the third.
    expected |= dict.fromkeys([*range(1200, 1400), *range(5000, 5300)], 1)
    assert {n: count for n, count in found.items() if n not in lessened} == expected
    assert all(found.get(n, 0) <= 2 for n in lessened) and on_each_host.BAD_DOCUMENT not in found


@pytest.mark.timeout(300)
def test_buckets_in_lanes_and_a_mix_of_batches_on_any_number_of_hosts(tmp_path):
    corpora.write(tmp_path / "a", [300] * 4)
    corpora.write(tmp_path / "b", [400] * 2, 2000)
    with iter(on_each_host.grouped(tmp_path)) as local:
        unbroken, state = take(local, 17), local.get_state()
        unbroken += listed(local)
    two = run(tmp_path, 2, 4, "groups,failing_groups")
    for found in two["groups"]:
        assert found["batches"] == unbroken[:9] + unbroken[17:] and found["state"] == state
    assert not set.intersection(*(set(found["seen"]) for found in two["groups"]))
    errors, steps = zip(*itertools.chain(*two["failing_groups"]))
    assert len(set(steps)) == 1 and sum("Another host could not" in error for error in errors) == 2
    assert sum("record 50 of" in error for error in errors) == 2
    (tmp_path / "state.json").write_text(json.dumps(state))
    for found in run(tmp_path, 4, 2, "groups")["groups"]:
        assert found["batches"] == unbroken[17:26] + unbroken[34:]


@pytest.mark.slow
def test_media_by_range_is_the_same_on_two_hosts_and_through_a_worker(tmp_path):
    (tmp_path / "a").mkdir()
    corpora.write(tmp_path / "a", [20, 30])
    files = {"video": video(), "sound": recording("FLAC", 3), "picture": encoded(picture(), "PNG")}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    expected = listed(plan := on_each_host.by_range(tmp_path))
    assert len({json.dumps(batch) for batch in expected}) == 4
    assert run(tmp_path, 2, 2, "media")["media"] == [expected] * 2
    with jf.Worker(plan) as worker:
        assert listed(jf.connect([worker.address])) == expected
