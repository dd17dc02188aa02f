"""A real S3 server on loopback, for tests and benchmarks: SeaweedFS, whose program is `weed`."""

import contextlib
import json
import os
import pathlib
import socket
import subprocess
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

_START_SECONDS = 60


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


@contextlib.contextmanager
def running(folder: pathlib.Path) -> Iterator[dict[str, Any]]:
    """Yields the `storage_options` of a server that keeps its data in `folder`."""
    keys = [{"accessKey": "dummy", "secretKey": "dummy"}]
    identities = [{"name": "test", "credentials": keys, "actions": ["Admin"]}]
    (config := folder / "s3.json").write_text(json.dumps({"identities": identities}))
    names = [
        f"{s}.port{kind}" for s in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    ]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = ["weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
    command += [f"-s3.config={config}", "-s3.port.iceberg=0", "-master.telemetry=false"]
    command += ["-master.volumeSizeLimitMB=256", "-master.raftHashicorp", "-volume.minFreeSpace=0"]
    command += ["-volume.max=100", *(f"-{name}={port}" for name, port in ports.items())]
    with (
        mock.patch.dict(os.environ, AWS_EC2_METADATA_DISABLED="true"),
        (folder / "log").open("w") as log,
    ):
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        try:
            until = time.monotonic() + _START_SECONDS
            while not _is_listening(ports["s3.port"]):
                if server.poll() is not None or time.monotonic() > until:
                    raise OSError(f"SeaweedFS did not start:\n{(folder / 'log').read_text()}")
                with contextlib.suppress(subprocess.TimeoutExpired):
                    server.wait(0.2)
            yield {
                "endpoint_url": f"http://127.0.0.1:{ports['s3.port']}",
                "key": "dummy",
                "secret": "dummy",
                "client_kwargs": {"region_name": "us-east-1"},
            }
        finally:
            server.kill()
            server.wait()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))
