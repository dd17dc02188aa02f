"""What the name of a file says about it, and the patterns that stand for several names."""

import glob
import itertools
import re
from collections.abc import Callable, Iterable

from jaxfeed.errors import DataError
from jaxfeed.storage import urls

COMPRESSED_SUFFIXES = ("", ".gz", ".zst", ".zstd", ".bz2", ".xz")
# What operating systems, Spark and Hadoop leave beside data.
_MARKER = (
    r"__MACOSX|Thumbs\.db|desktop\.ini|_SUCCESS|_(started|committed)_\w+|_(common_)?metadata"
    r"|_temporary|_delta_log|_spark_metadata|[^/]*_\$folder\$"
)
_JUNK = re.compile(rf"(^|/)(\.[^/.][^/]*|{_MARKER})(/|$)", re.IGNORECASE)
# Files that are never data, so that passing them over needs no mention.
_WELL_KNOWN = re.compile(
    rf"(^|/)({_MARKER}|\.DS_Store|\._[^/]*|\.git\w*|\.[^/]*\.crc|\.ipynb_checkpoints|README(\.\w+)?"
    r"|LICEN[CS]E(\.\w+)?|(dataset_infos?|dataset_dict|features|state)\.json|cache-[0-9a-f]{16}[^/]*)"
    r"(/|$)",
    re.IGNORECASE,
)
# Bookkeeping folders, and the cache files of Hugging Face Datasets.
_BY_PRODUCT = re.compile(r"(^|/)(_[^/=]*/|cache-[0-9a-f]{16}[^/]*\.arrow$)")
_MARKED = re.compile(rf"(^|/)({_MARKER}|\.git|\.ipynb_checkpoints)(/|$)", re.IGNORECASE)
_ABOUT = re.compile(
    r"((?i:readme|licen[cs]e)([-_.][A-Za-z]{2})?|(README|LICEN[CS]E)[-_.][A-Za-z_-]+"
    r"|COPYING|NOTICE|CITATION|CHANGELOG)(?i:\.(txt|md|rst))?"
)
# The extensions of files that often lie beside data, and of formats that other readers take.
_OTHER_KINDS = frozenset(
    [
        "md",
        "rst",
        "txt",
        "text",
        "html",
        "pdf",
        "tex",
        "bib",
        "cff",
        "py",
        "pyc",
        "ipynb",
        "sh",
        "yaml",
        "yml",
        "toml",
        "cfg",
        "ini",
        "xml",
        "log",
        "lock",
        "bak",
        "tmp",
        "md5",
        "sha1",
        "sha256",
        "sha512",
        "sum",
        "crc",
        "sig",
        "asc",
        "idx",
        "index",
        "meta",
        "metadata",
        "db",
        "sqlite",
        "avro",
        "zip",
        "tar",
        "tgz",
        "json",
        "jsonl",
        "ndjson",
        "csv",
        "tsv",
        "xlsx",
        "parquet",
        "arrow",
        "feather",
        "tfrecord",
        "tfrecords",
        "array_record",
        "npy",
        "npz",
        "pkl",
        "pickle",
        "pt",
        "bin",
        "mat",
        "model",
        "png",
        "jpg",
        "jpeg",
        "gif",
        "svg",
    ]
)
_DESCRIPTION = re.compile(
    "(?<![a-z])(meta(data)?|manifest|config|stats|schema|infos?|index|summary|vocab|tokenizer)"
    "(?![a-z])"
)
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|dev|eval)(?:ing|id|idation)?(?:set|data)?(?![a-z])")
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+(?=(\.\w+)?$)")
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_EXTENSION = re.compile(r"(\.[A-Za-z]\w*)+$")

_ENDING = re.compile(r"\.[^.]+?(\.(gz|zstd?|bz2|xz|lz4))?$")
_MAX_EXPANSIONS = 1 << 20


def is_junk(relative: str) -> bool:
    """Whether a path is hidden, or is a marker such as `Thumbs.db` or `_SUCCESS`."""
    return _JUNK.search(relative) is not None


def is_well_known(relative: str) -> bool:
    """Whether a path is a marker, a README, or a library's own description of a dataset."""
    return _WELL_KNOWN.search(relative) is not None


def is_marked(relative: str) -> bool:
    """Whether a path lies in a folder of some program's own, such as `__MACOSX` or `.git`."""
    return _MARKED.search(relative) is not None


def is_about_data(relative: str) -> bool:
    """Whether a path is that of a README, a licence or the like."""
    return _ABOUT.fullmatch(relative.rpartition("/")[2]) is not None


def unpacked(name: str) -> str:
    """Returns the name that a file would have once it was decompressed."""
    return re.sub(r"\.(gz|zstd?|bz2|xz)$", "", re.sub(r"\.tgz$", ".tar", name))


def may_be_shard(relative: str, suffixes: tuple[str, ...]) -> bool:
    """Whether a file may be data for a reader of `suffixes`, though it has none of them."""
    if is_junk(relative) or is_well_known(relative) or is_by_product(relative):
        return False
    base = relative.rpartition("/")[2]
    stem, dot, extension = unpacked(_SHARD_NUMBER.sub("", base).lower()).rpartition(".")
    if not dot:
        return not base[0].isupper()  # as Makefile and SHA256SUMS are
    if extension == "json" and ".jsonl" in suffixes:
        return not _DESCRIPTION.search(stem)
    return extension not in _OTHER_KINDS or f".{extension}" in suffixes


def has_suffix(name: str, suffixes: tuple[str, ...]) -> bool:
    """Whether a name ends in one of `suffixes`, before any `-00000-of-00008`."""
    return _SHARD_NUMBER.sub("", name.lower()).endswith(suffixes)


def is_by_product(relative: str) -> bool:
    return _BY_PRODUCT.search(relative) is not None


def splits_in(relative: str) -> set[str]:
    """Returns the split, such as `train`, that the first part of a path to name just one names."""
    named = (set(_SPLIT.findall(part)) for part in relative.lower().split("/"))
    return next((splits for splits in named if len(splits) == 1), set())


def patterns_for(folder: str, relative: Iterable[str]) -> list[str]:
    """Returns patterns that match these files of a folder, one for each extension."""
    bases = {name.rpartition("/")[2].lower() for name in relative}
    endings = {match[0] if (match := _ENDING.search(base)) else base for base in bases}
    return [f"{folder.rstrip('/')}/**/*{re.sub(r'[0-9]{2,}', '*', end)}" for end in sorted(endings)]


def is_split(name: str) -> bool:
    return _SPLIT.fullmatch(name.lower()) is not None


def expand_braces(entry: str, exists: Callable[[str], bool]) -> list[str]:
    """Expands `{000..127}` and `{a,b}`, as a shell does, unless a file or folder has that name."""
    match = _BRACES.search(entry.partition("?")[0] if urls.is_http(entry) else entry)
    if not match or exists(entry[: match.end()] + entry[match.end() :].partition("/")[0]):
        return [entry]
    if match[3] is not None:
        choices = match[3].split(",")
    else:
        numbers = range(int(match[1]), int(match[2]) + 1)
        if not 0 < numbers.stop - numbers.start <= _MAX_EXPANSIONS:
            raise DataError(f"{match[0]} in a path must rise, by at most {_MAX_EXPANSIONS}.")
        width = len(match[1]) if match[1].startswith("0") else 0
        choices = [f"{number:0{width}}" for number in numbers]
    tails = expand_braces(entry[match.end() :], lambda name: False)
    if len(choices) * len(tails) > _MAX_EXPANSIONS:
        raise DataError(f"The braces in a path give over {_MAX_EXPANSIONS} names. Use a pattern.")
    expanded = [entry[: match.start()] + choice + tail for choice in choices for tail in tails]
    if "{" in entry[: match.start()]:  # these braces lay within others
        return list(dict.fromkeys(itertools.chain(*(expand_braces(e, exists) for e in expanded))))
    return expanded


def literal_folder(pattern: str, is_folder: Callable[[str], bool]) -> str:
    """Returns the start of a pattern that is no pattern, up to and with its last slash.

    A folder that exists stands for itself, even if its name has brackets.
    """
    folder = ""
    for name in pattern.split("/")[:-1]:
        if glob.escape(name) != name and ("*" in name or not is_folder(folder + name)):
            break
        folder += name + "/"
    return folder


def any_case(pattern: str) -> str:
    """Lets `*.jpg` match `A.JPG`."""
    if not (match := _EXTENSION.search(pattern)):
        return pattern
    extension = re.sub("[A-Za-z]", lambda c: f"[{c[0].lower()}{c[0].upper()}]", match[0])
    return pattern[: match.start()] + extension + pattern[match.end() :]
