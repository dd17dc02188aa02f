"""Who may talk to a worker, and where it may listen."""

from __future__ import annotations

import dataclasses
import hmac
import ipaddress
import logging
import pathlib
import re
from typing import Any

from jaxfeed.errors import SpecError
from jaxfeed.storage.paths import Path


@dataclasses.dataclass(frozen=True, kw_only=True)
class Credentials:
    """For a worker and for its clients alike. The three files are PEM.

    Attributes:
        token: A shared secret, which the worker demands and the client sends.
        certificate: This side's certificate chain. On a worker, it turns on TLS.
        key: Its private key.
        authority: Signs the other side's certificates. On a client it turns on TLS, and on a
            worker mutual TLS.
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


def pem(path: Path | None) -> bytes | None:
    if path is None:
        return None
    if b"-----BEGIN " not in (data := pathlib.Path(path).expanduser().read_bytes()):
        raise SpecError(f"{str(path)!r} is not a PEM file. Convert it with openssl.")
    return data


def metadata(credentials: Credentials) -> tuple[tuple[str, str], ...]:
    return () if credentials.token is None else (("authorization", f"Bearer {credentials.token}"),)


def admits(credentials: Credentials, given: Any) -> bool:
    shown = str(dict(given).get("authorization", "")).encode()
    return all(hmac.compare_digest(shown, wanted.encode()) for _, wanted in metadata(credentials))


def host_and_port(address: Any) -> tuple[str, int]:
    found = re.fullmatch(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):(\d{1,5})", str(address).strip())
    if not found or int(found[2]) > 65535:
        raise SpecError(
            f'The address {address!r} is not HOST:PORT. Write it like "127.0.0.1:5050".'
        )
    return found[1], int(found[2])


def normalised(address: Any) -> str:
    return "{}:{}".format(*host_and_port(address))


def ip_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address("127.0.0.1" if host == "localhost" else host.strip("[]"))
    except ValueError:
        return None


def check_may_listen(address: str, credentials: Credentials, insecure: bool) -> None:
    """TLS alone does not count: it would still let anyone read the data."""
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
