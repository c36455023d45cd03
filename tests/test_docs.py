"""The docs' samples run, their links lead somewhere, and they name everything that is public."""

import re
import sys
import types

import pytest

from tests.support.processes import ROOT
from tests.test_public_api import PUBLIC, members_of, public_surface

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
SAMPLES = {name: re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text()) for name, page in PAGES.items()}


@pytest.mark.parametrize("page", [name for name, samples in SAMPLES.items() if samples])
def test_the_samples_run(page, monkeypatch):
    module = types.ModuleType("sample")
    monkeypatch.setitem(sys.modules, "sample", module)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    for sample in SAMPLES[page]:
        exec(compile(sample, page, "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / (file or page)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    readme = PAGES["README.md"].read_text()
    assert [name for name in PAGES if name != "README.md" and f"(docs/{name})" not in readme] == []


def test_the_api_page_has_every_public_name():
    from accel_trainer import Trainer

    names = [name for names in PUBLIC.values() for name in names] + list(members_of(Trainer))
    assert [name for name in names if not re.search(rf"`{name}\b", PAGES["api.md"].read_text())] == []


def test_every_config_key_and_flag_is_documented():
    manual = "\n".join(page.read_text() for page in PAGES.values())
    entries = [line.split(" = ")[0].split() for line in public_surface() if line.startswith(("key ", "accel-trainer "))]
    assert len(entries) > 60
    assert [entry for entry in entries if entry[-1] not in manual] == []
