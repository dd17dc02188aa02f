import re

import pytest

from tests.support import ROOT, run_python, run_with_ray

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.name}:{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_runs(name, tmp_path, monkeypatch):
    for module in re.findall(r"^import (streaming|litdata)$", EXAMPLES[name], re.MULTILINE):
        pytest.importorskip(module)  # these need PyTorch
    if "ray_workers" in EXAMPLES[name]:
        done = run_with_ray(EXAMPLES[name], tmp_path)
        assert done.returncode == 0, done.stderr
        return
    monkeypatch.chdir(tmp_path)
    exec(compile(EXAMPLES[name], name, "exec"), {"__name__": "example"})


@pytest.mark.parametrize(
    "line", re.findall(r"^jaxfeed (.*)", (ROOT / "docs/profiling.md").read_text(), re.MULTILINE)
)
def test_command_runs(line, tmp_path):
    done = run_python("-m", "jaxfeed", *line.replace("=timeline", f"={tmp_path}/t").split())
    assert done.returncode == 0 and "pack" in done.stdout, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
