import re

import pytest

from tests.support import ROOT

FOLDERS = re.findall(
    r"^\| `([a-z]+)` \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE
)
SHARED = ["errors", "arguments", "extras", "lazy", "watchdog"]


def test_the_architecture_page_lists_every_folder():
    assert sorted(FOLDERS) == sorted(p.parent.name for p in ROOT.glob("jaxfeed/*/__init__.py"))


@pytest.mark.parametrize("name", SHARED)
def test_the_shared_modules_import_no_folder(name):
    source = (ROOT / "jaxfeed" / f"{name}.py").read_text()
    assert set(re.findall(r"(?:from|import) jaxfeed\b\S*", source)) <= {"from jaxfeed.errors"}


@pytest.mark.parametrize("folder", FOLDERS)
def test_imports_point_one_way(folder):
    source = "".join(path.read_text() for path in (ROOT / "jaxfeed" / folder).rglob("*.py"))
    imported = set(re.findall(r"from jaxfeed\.(\w+)", source)) - set(SHARED)
    named = set(re.findall(r"\w+", " ".join(re.findall(r"from jaxfeed import (.*)", source))))
    imported |= named - set(SHARED)
    assert imported <= set(FOLDERS[: FOLDERS.index(folder) + 1])
    assert folder == "infeed" or not re.search(r"(import|from) jax\b", source)
