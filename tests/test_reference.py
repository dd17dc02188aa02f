"""Runs the examples of the API reference, and checks that every public name has one."""

import doctest
import functools
import inspect
import pkgutil
import re

import pytest

from tests.compatibility.test_interface import interface
from tests.support import ROOT, run_with_ray

PAGES = sorted((ROOT / "docs/reference").glob("*.md"))
# The text from each `::: name` directive to the next one, by name.
ENTRIES = [
    entry
    for page in PAGES
    for entry in re.findall(r"^::: (\S+)\n(.*?)(?=^::: |\Z)", page.read_text(), re.M | re.S)
]


def blocks(text, language):
    return list(re.finditer(rf"^```{language}\n(.*?)^```", text, re.M | re.S))


def resolve(name):
    """Returns what a dotted name stands for: of a method or a property, its definition."""
    owner, _, member = name.rpartition(".")
    if owner and inspect.isclass(found := resolve(owner)):
        return inspect.getattr_static(found, member)
    return pkgutil.resolve_name(name)


def is_attribute(name):
    """Whether this is a stored value, such as `Threads.n`, which its class's entry describes."""
    if not inspect.isclass(resolve(name.rpartition(".")[0])):
        return False
    value = resolve(name)
    return inspect.ismemberdescriptor(value) or not hasattr(value, "__get__")


@functools.cache
def public_names():
    names = [f"jaxfeed.{line}" for line in interface() if "(" not in line]
    return [n for n in names if not inspect.ismodule(resolve(n)) and not is_attribute(n)]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if ":::" in page.read_text()], ids=lambda page: page.stem
)
def test_the_examples_give_the_results_shown(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, examples = page.read_text(), []
    for block in blocks(text, "pycon"):
        for example in doctest.DocTestParser().get_examples(block[1]):
            example.lineno += text.count("\n", 0, block.start(1))
            examples.append(example)
    test = doctest.DocTest(examples, {"__name__": "example"}, page.name, str(page), 0, None)
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    failed, attempted = runner.run(test, out=report.append)
    assert attempted and not failed, "".join(report)


@pytest.mark.slow
def test_the_ray_example_runs(tmp_path):
    """It is the only example that is not a doctest, because it needs a process of its own."""
    (code,) = [block[1] for page in PAGES for block in blocks(page.read_text(), "python")]
    assert "ray_workers" in code
    done = run_with_ray(code, tmp_path)
    assert done.returncode == 0, done.stderr


def test_every_public_name_has_an_entry():
    """An inherited method needs only one entry, under any class that has the same function."""
    documented = [resolve(name) for name, _ in ENTRIES]
    missing = [name for name in public_names() if not any(resolve(name) is d for d in documented)]
    assert not missing


def test_no_name_has_two_entries():
    names = [name for name, _ in ENTRIES]
    assert sorted(names) == sorted(set(names))


def test_every_entry_has_an_example():
    """Exceptions may share one."""
    bare = [resolve(name) for name, text in ENTRIES if not blocks(text, "(?:pycon|python)")]
    assert not [v for v in bare if not (inspect.isclass(v) and issubclass(v, Exception))]


@pytest.mark.parametrize(
    "page",
    [*PAGES, *sorted((ROOT / "docs").glob("*.md"))],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_links_stay_within_the_site(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = (page.parent / path).resolve() if path else page
        assert target.exists() and target.is_relative_to((ROOT / "docs").resolve()), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
