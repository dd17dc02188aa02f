"""Keeps the passwords and signatures in URLs out of messages, saved state and the disk."""

import hashlib
import re
import urllib.parse

_PASSWORD = re.compile(r"(?<=://)[^/\s'\"]*:[^/\s'\"]*@")
_QUERY = re.compile(r"(https?://[^\s?'\"]*)\?[^\s'\"]*?(?=::|[\s'\"]|$)")
# The parameters of a signed URL, which change while the file stays the same.
_SIGNING = re.compile(
    r"x-amz-.*|x-goog-.*|awsaccesskeyid|googleaccessid|signature|expires|policy|key-pair-id"
    r"|.*token|sig|s[eiprstv]|spr|sk[a-z]+",
    re.IGNORECASE,
)


def redacted(text: str) -> str:
    """Returns `text` without the user, password and query of any URL in it."""
    return _QUERY.sub(r"\1", _PASSWORD.sub("", text))


def query_hash(url: str) -> str:
    """Identifies the part of an HTTP query that may choose the file. It is empty if none does."""
    query = url.partition("?")[2] if url.startswith("http") else ""
    pairs = urllib.parse.parse_qsl(query, keep_blank_values=True)
    kept = [pair for pair in pairs if not _SIGNING.fullmatch(pair[0])]
    return hashlib.blake2b(repr(kept).encode(), digest_size=8).hexdigest() if kept else ""
