"""The wire format, and what each side does with input that breaks it."""

import contextlib
import gc
import weakref

import grpc
import hypothesis
import numpy as np
import pytest
import trustme
from google.protobuf import descriptor_pb2, message_factory
from grpc_health.v1 import health_pb2, health_pb2_grpc
from hypothesis import strategies as st

import jaxfeed as jf
from jaxfeed.remote import messages, security, wire
from tests.remote.test_serving import serving
from tests.support import ROOT, run_python


def test_the_compiled_descriptor_is_that_of_the_proto(tmp_path):
    folder, parse = ROOT / "jaxfeed/remote", descriptor_pb2.FileDescriptorSet.FromString
    flags = f"-I{folder}", f"--descriptor_set_out={tmp_path}/out", "worker.proto"
    assert run_python("-m", "grpc_tools.protoc", *flags).returncode == 0
    assert parse((tmp_path / "out").read_bytes()) == parse((folder / "worker.binpb").read_bytes())


def test_no_message_class_is_left_to_the_garbage_collector():
    """Protobuf crashes if one thread uses a class while another frees it."""
    by_name = messages.Header.DESCRIPTOR.file.message_types_by_name
    classes = [weakref.ref(message_factory.GetMessageClass(by_name[name])) for name in by_name]
    gc.collect()
    assert all(each() for each in classes)
    assert not any(by_name[name].nested_types for name in by_name)


@pytest.fixture
def raw():
    """A channel to a worker whose rows are of 1 MB, and that worker's identity."""
    rows = jf.arange(10**6).map(lambda i: np.full(1 << 20, i, "u1"))
    with serving(rows, insecure=True) as worker, grpc.insecure_channel(worker.address) as channel:
        described = channel.unary_unary(f"/{messages.SERVICE}/Describe")(b"")
        yield channel, messages.Description.FromString(described).identity


def test_bad_requests_get_errors_and_the_worker_goes_on(raw):
    channel, identity = raw
    fetch = channel.unary_stream(f"/{messages.SERVICE}/Fetch")

    def request(index=(0,), top=(), **items):
        numbers = np.array(index, "<i8").tobytes()
        items = (
            dict.fromkeys(("index", "order_epoch", "random_epoch"), numbers)
            | {"columns": [0]}
            | items
        )
        return messages.FetchRequest(
            **{"identity": identity, "items": items, **dict(top)}
        ).SerializeToString()

    wrong = [
        b"\xff\xff",
        request([]),
        request([-1]),
        request(range(5000)),
        request(order_epoch=b"1"),
        request(columns=[1]),
        request(columns=[0] * 9999),
        request(shares=[{"parts": 0, "mine": [0]}]),
        request(top={"part": 1}),
        request(top={"window": {"stop": 5}}),
    ]
    codes = dict.fromkeys(wrong, "INVALID_ARGUMENT") | {
        request(top={"identity": "other"}): "FAILED_PRECONDITION",
        bytes(messages.MAX_REQUEST_BYTES + 1): "RESOURCE_EXHAUSTED",
    }
    for message, code in codes.items():
        with pytest.raises(grpc.RpcError) as raised:
            list(fetch(message))
        assert raised.value.code().name == code
    header, *chunks = map(messages.FetchResponse.FromString, fetch(request(range(7, 12))))
    assert list(header.header.columns[0].shape) == [5, 1 << 20]
    assert len(chunks) == 2
    assert (
        b"".join(c.data for c in chunks) == np.arange(7, 12, dtype="u1").repeat(1 << 20).tobytes()
    )
    check = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert check.status == check.SERVING


SPECS = [jf.Spec((None,), "i4"), jf.Spec((), str), jf.Spec(None, "f2")]
COLUMNS = [
    jf.Ragged(np.arange(3, dtype="i4"), [0, 1, 3]),
    np.array(["é", ""], object),
    [np.ones((2, 2), "f2"), np.ones(1, "f2")],
]


@hypothesis.settings(max_examples=400)
@hypothesis.given(
    st.booleans(), st.integers(0, 1), st.integers(0, 200), st.binary(max_size=9), st.integers(0, 2)
)
def test_a_damaged_answer_is_refused_or_still_fits(compress, number, at, new, removed):
    responses = list(wire.write(COLUMNS, compress))
    at %= len(responses[number])
    responses[number] = responses[number][:at] + new + responses[number][at + removed :]
    with contextlib.suppress(wire.MalformedError):
        found = wire.Reader(iter(responses)).columns(SPECS, 2, np.empty)
        assert [len(column) for column in found] == [2] * 3 and found[0][1].ndim == 1


def test_a_size_is_checked_before_it_is_allocated():
    header = messages.FetchResponse(header={"columns": [{"shape": [1, 1 << 40]}]})
    with pytest.raises(wire.MalformedError, match="over the limit"):
        wire.Reader(iter([header.SerializeToString()])).columns(SPECS[:1], 1, None)


def test_an_exception_from_a_worker_runs_no_code():
    types = ["os:system", "antigravity:x", "builtins:SystemExit", "builtins:ValueError"]
    error = messages.exception(
        messages.Header(failure={"types": types, "message": "m"}).failure, "a"
    )
    assert type(error) is ValueError and str(error) == "system: m"


@pytest.mark.parametrize("over_grpc", [False, True])
def test_a_token(over_grpc):
    right = jf.Credentials(token="secret")
    with serving(jf.arange(3), over_grpc, credentials=right) as worker:
        for wrong in (None, jf.Credentials(token="secre")):
            with pytest.raises(jf.WorkerError, match="UNAUTHENTICATED"):
                jf.connect(worker.address, credentials=wrong)
        assert list(jf.connect(worker.address, credentials=right)) == [0, 1, 2]
    assert "secret" not in repr(right)


@pytest.mark.parametrize("mutual", [False, True])
def test_tls(mutual, tmp_path):
    def issued(name, authority):
        leaf = authority.issue_cert("127.0.0.1")
        files = {
            "certificate": leaf.cert_chain_pems[0],
            "key": leaf.private_key_pem,
            "authority": authority.cert_pem,
        }
        for kind, pem in files.items():
            pem.write_to_path(tmp_path / f"{name}-{kind}")
        return {kind: tmp_path / f"{name}-{kind}" for kind in files}

    ours, strange = issued("ours", trustme.CA()), issued("strange", trustme.CA())
    trusting = {"authority": ours["authority"]}
    own = jf.Credentials(**ours | ({} if mutual else {"authority": None}))
    with jf.Worker(jf.arange(3), credentials=own) as worker:
        good = jf.Credentials(**ours if mutual else trusting)
        assert list(jf.connect(worker.address, credentials=good)) == [0, 1, 2]
        for bad in [{}, strange, *[trusting, strange | trusting] * mutual]:
            with pytest.raises(jf.WorkerError, match=worker.address):
                jf.connect(worker.address, 0.3, jf.Credentials(**bad))


def test_listening_beyond_loopback_needs_credentials_or_a_flag():
    tls = jf.Credentials(certificate="c", key="k")
    for address in ("0.0.0.0:0", "[::]:0", "worker-3:0"):
        for credentials in (jf.Credentials(), tls):
            with pytest.raises(jf.SpecError, match="insecure=True"):
                security.check_may_listen(address, credentials, False)
            security.check_may_listen(address, credentials, True)
        security.check_may_listen(address, jf.Credentials(token="t"), False)


def test_a_port_in_use_and_a_malformed_address():
    with jf.Worker(jf.arange(3)) as worker, pytest.raises(jf.WorkerError, match="cannot listen"):
        jf.Worker(jf.arange(3), worker.address)
    with pytest.raises(jf.SpecError, match="not HOST:PORT"):
        jf.connect("http://127.0.0.1")
