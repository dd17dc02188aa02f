"""Keeps the passwords and signatures in URLs out of messages, saved state and the disk."""

import hashlib
import re
import urllib.parse

_SIGNATURES = {"sig", "signature", "x-amz-signature", "x-goog-signature"}
# The parameters that go with a signature on S3, Google Cloud Storage, CloudFront and Azure.
_SIGNING = re.compile(
    r"x-amz-.*|x-goog-.*|awsaccesskeyid|googleaccessid|signature|expires|policy|key-pair-id"
    r"|sig|s[eiprstv]|spr|srt|sip|sk[estv]|skoid|sktid"
)


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def redacted(url: str) -> str:
    """Returns a URL, or a chain of them, without passwords and without HTTP's user and query."""
    links = re.split(r"::(?=\w+://)", url)
    for number, link in enumerate(links):
        user = r"(?<=://)[^/]*@" if is_http(link) else r"(?<=://)[^/]*:[^/]*@"
        links[number] = re.sub(user, "", link.partition("?")[0] if is_http(link) else link, count=1)
    return "::".join(links)


def redacted_text(text: str) -> str:
    """Redacts the URLs in another library's message. It cuts to the line's end rather than leak."""
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    return re.sub(r"(https?://[^?\n]*)\?.*", r"\1", text)


def query_hash(url: str) -> str:
    """Identifies the part of an HTTP query that may choose the file. It is empty if none does."""
    query = url.partition("?")[2] if is_http(url) else ""
    pairs = urllib.parse.parse_qsl(query, keep_blank_values=True)
    if any(name.lower() in _SIGNATURES for name, _ in pairs):
        pairs = [pair for pair in pairs if not _SIGNING.fullmatch(pair[0].lower())]
    return hashlib.blake2b(repr(pairs).encode(), digest_size=8).hexdigest() if pairs else ""
