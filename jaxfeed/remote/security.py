"""Tokens and TLS settings for workers, and the checks on the addresses that they use."""

import contextlib
import dataclasses
import hmac
import ipaddress
import logging
import os
import pathlib
import re
import secrets
import tempfile
from typing import Any

from jaxfeed.errors import SpecError
from jaxfeed.storage.paths import Path

_PROCESS_TOKEN = secrets.token_hex()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Credentials:
    """The token and TLS files that secure a connection between a client and a worker.

    Pass one to `Worker` and one to `connect`. The three files must be in PEM format.

    Attributes:
        token: A shared secret. The client sends it, and the worker refuses calls without it.
        certificate: The path of this side's certificate chain. On a worker, it turns on TLS.
        key: The path of the private key for `certificate`.
        authority: The path of the CA certificate that verifies the other side. On a client it turns
            on TLS, and on a worker it turns on mutual TLS.
    """

    token: str | None = dataclasses.field(default=None, repr=False)
    certificate: Path | None = None
    key: Path | None = None
    authority: Path | None = None

    def __post_init__(self) -> None:
        if self.token is not None and not re.fullmatch("[!-~]{1,4096}", self.token):
            raise SpecError(
                "The token must be printable ASCII, with no space or line end. Strip it."
            )
        if (self.certificate is None) != (self.key is None):
            raise SpecError("A certificate needs its key, and a key its certificate. Give both.")


def checked(credentials: Any) -> Credentials:
    if not isinstance(credentials, Credentials | None):
        raise TypeError("credentials must be a jf.Credentials(token=...), or None.")
    return credentials or Credentials()


def read_pem(path: Path | None) -> bytes | None:
    if path is None:
        return None
    if b"-----BEGIN " not in (data := pathlib.Path(path).expanduser().read_bytes()):
        raise SpecError(f"{str(path)!r} is not a PEM file. Convert it with openssl.")
    return data


def token_metadata(credentials: Credentials) -> tuple[tuple[str, str], ...]:
    return () if credentials.token is None else (("authorization", f"Bearer {credentials.token}"),)


def for_own_user(credentials: Credentials, address: str, is_worker: bool) -> Credentials:
    """Adds, on loopback, the token that only this user's processes know, unless there is one."""
    if credentials.token or not ((ip := ip_of(host_and_port(address)[0])) and ip.is_loopback):
        return credentials
    return dataclasses.replace(credentials, token=_own_token(is_worker))


def _own_token(may_create: bool) -> str:
    """Without a home folder to keep it in, the token is known to this process alone."""
    folder = os.path.expanduser(os.environ.get("XDG_CONFIG_HOME") or "~/.config")
    path = pathlib.Path(folder, "jaxfeed", "worker-token")
    with contextlib.suppress(OSError):
        if may_create and not path.exists():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as new:  # of mode 0600
                print(secrets.token_hex(), file=new, flush=True)
                with contextlib.suppress(FileExistsError):  # another worker was first
                    os.link(new.name, path)
        status, token = path.stat(), path.read_text("latin-1").strip()
        is_private = status.st_uid == os.getuid() and not status.st_mode & 0o077
        if is_private and re.fullmatch("[0-9a-f]{32,}", token):
            return token
    return _PROCESS_TOKEN


def has_valid_token(credentials: Credentials, metadata: Any) -> bool:
    sent = str(dict(metadata).get("authorization", "")).encode()
    expected = token_metadata(credentials)
    return all(hmac.compare_digest(sent, value.encode()) for _, value in expected)


def host_and_port(address: Any) -> tuple[str, int]:
    match = re.fullmatch(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):(\d{1,5})", str(address).strip())
    if not match or int(match[2]) > 65535:
        raise SpecError(
            f'The address {address!r} is not HOST:PORT. Write it like "127.0.0.1:5050".'
        )
    return match[1], int(match[2])


def normalised(address: Any) -> str:
    return "{}:{}".format(*host_and_port(address))


def ip_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address("127.0.0.1" if host == "localhost" else host.strip("[]"))
    except ValueError:
        return None


def check_may_listen(address: str, credentials: Credentials, insecure: bool) -> None:
    """Requires a token or mutual TLS beyond loopback. Plain TLS would still admit any client."""
    if credentials.authority and not credentials.certificate:
        raise SpecError("Mutual TLS needs the worker's own certificate and key too. Give them.")
    if (ip := ip_of(host_and_port(address)[0])) and ip.is_loopback:
        return
    if not (credentials.token or credentials.authority or insecure):
        raise SpecError(
            f"At {address}, anyone on the network could read the data. Give a token or mutual TLS; "
            "on a network that you trust, pass insecure=True (--insecure)."
        )
    if not credentials.certificate:
        logging.getLogger("jaxfeed").warning("%s has no TLS, so its traffic can be read.", address)
