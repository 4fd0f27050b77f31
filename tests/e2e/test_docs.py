"""The manual matches the program."""

import re

from cell import ROOT, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_flag_reference_is_current():
    """Regenerate it with `build/lockstep flags > docs/flags.md`."""
    assert (ROOT / "docs" / "flags.md").read_text() == run("flags").stdout


def test_every_link_leads_to_a_page_and_heading():
    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append((page.name, file, anchor))
    assert broken == []


def test_the_architecture_page_names_files_that_exist():
    names = re.findall(r"`(\w+/[\w/.]*)`", (ROOT / "docs" / "architecture.md").read_text())
    assert len(names) > 20
    folders = (ROOT, ROOT / "src", ROOT / "src" / "backend")
    assert [name for name in names if not any((top / name).exists() for top in folders)] == []
