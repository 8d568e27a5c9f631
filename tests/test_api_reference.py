"""The API reference has every public name with its true signature, and the manual's links lead somewhere."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import flexattn
import flexattn.distributed

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NAMES = [
    *(name for name in flexattn.__all__ if name != "numerics"),
    *(f"numerics.{name}" for name in flexattn.numerics.__all__),
    *(f"distributed.{name}" for name in flexattn.distributed.__all__),
    "BlockMask.from_kv_blocks",
    "BlockMask.from_block_map",
]


def signature_of(name):
    """Without annotations. A module has none, and nor has a class that users do not make."""
    found = pkgutil.resolve_name(f"flexattn.{name}")
    if not inspect.isroutine(found) and not name.startswith("Aux"):
        return ""
    bare = [parameter.replace(annotation=parameter.empty) for parameter in inspect.signature(found).parameters.values()]
    return str(inspect.Signature(bare)).replace("'", '"')


def test_the_reference_is_whole_and_current():
    text = " ".join((ROOT / "docs/api.md").read_text().split())
    assert not [name for name in NAMES if f"- `{name}{signature_of(name)}`" not in text]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    assert page == PAGES[0] or f"(docs/{page.name})" in PAGES[0].read_text(), "the README does not list it"
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"
