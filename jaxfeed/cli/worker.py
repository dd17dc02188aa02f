"""`jaxfeed worker`: serves a config's plan over gRPC until it is interrupted or terminated."""

import os
import pathlib
from collections.abc import Iterator
from typing import Any

from absl import flags

from jaxfeed import extras
from jaxfeed.cli import configs
from jaxfeed.remote import security
from jaxfeed.remote.security import Credentials
from jaxfeed.remote.worker import Worker

_ADDRESS = flags.DEFINE_string("address", "127.0.0.1:5050", "Where to listen, as HOST:PORT.")
_EXECUTOR = configs.executor_flags(__name__, "Requests computed at once; default: the cores.")
_CACHE = flags.DEFINE_integer("cache_megabytes", 256, "Results kept for other clients.", 0)
_TOKEN = flags.DEFINE_string("token_file", None, "Holds the token; default: $JAXFEED_TOKEN.")
_CERTIFICATE = flags.DEFINE_string("tls_certificate", None, "A PEM file; turns on TLS.")
_KEY = flags.DEFINE_string("tls_key", None, "The certificate's private key.")
_AUTHORITY = flags.DEFINE_string("tls_authority", None, "Signs clients' certificates: mutual TLS.")
_INSECURE = flags.DEFINE_bool("insecure", False, "Admit anyone, also beyond loopback.")
_METRICS = flags.DEFINE_string("metrics_address", None, "Serve Prometheus metrics at HOST:PORT.")
_DRAIN = flags.DEFINE_float("drain_seconds", 20, "How long calls may go on after SIGTERM.", 0)


def _serve() -> None:
    token = os.environ.get("JAXFEED_TOKEN")
    if _TOKEN.value:
        token = pathlib.Path(_TOKEN.value).read_text("utf-8-sig")
    credentials = Credentials(
        token=token and token.strip(),
        certificate=_CERTIFICATE.value,
        key=_KEY.value,
        authority=_AUTHORITY.value,
    )
    # Check this first, because building the plan may be slow.
    security.check_may_listen(_ADDRESS.value, credentials, _INSECURE.value)
    executor = _EXECUTOR()
    with (
        configs.plan() as plan,
        Worker(
            plan,
            _ADDRESS.value,
            executor=executor,
            cache_bytes=_CACHE.value << 20,
            credentials=credentials,
            insecure=_INSECURE.value,
        ) as worker,
    ):
        metrics = f", metrics at {_serve_metrics(worker, _METRICS.value)}" if _METRICS.value else ""
        try:
            print(f"Serving at {worker.address}{metrics}", flush=True)
            worker.wait()
        except configs.Terminated:
            print("Draining.", flush=True)
            worker.stop(_DRAIN.value)
        except KeyboardInterrupt:
            pass


def _serve_metrics(worker: Worker, address: str) -> str:
    """Serves the worker's `stats()`, which hold no user data, and returns the bound address."""
    prometheus = extras.load("prometheus_client", "metrics", "--metrics_address")
    families = extras.load("prometheus_client.core", "metrics", "--metrics_address")
    gauge, counter = families.GaugeMetricFamily, families.CounterMetricFamily

    class Collector:
        """Reads the worker's statistics each time Prometheus asks for them."""

        def collect(self) -> Iterator[Any]:
            for name, value in worker.stats().items():
                kind = gauge if name == "cache_bytes" else counter
                yield kind(f"jaxfeed_worker_{name}", name.replace("_", " "), value)

    host, port = security.host_and_port(address)
    prometheus.REGISTRY.register(Collector())
    return f"{host}:{prometheus.start_http_server(port, host.strip('[]'))[0].server_port}"


def run() -> None:
    configs.run(_serve)
