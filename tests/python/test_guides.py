"""The guides' commands, and the manual's links. The reward server's guide is in test_verl.py."""

import json
import re

from guide import ROOT, follow, script_of

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_speeding_up_a_model(tmp_path):
    printed = follow(script_of("speed-up-a-model"), tmp_path)
    assert re.search(r"^pass ", printed, re.MULTILINE), printed
    assert not re.search(r"(import|from) kernelwright", (tmp_path / "model_new.py").read_text())


def test_writing_a_kernel(tmp_path):
    printed = follow(script_of("write-a-kernel"), tmp_path)
    assert re.findall(r"^(wrong:|exit status \d|pass:)", printed, re.MULTILINE) == ["wrong:", "exit status 1", "pass:"]
    assert "padding" in printed


def test_training(tmp_path):
    printed = follow(script_of("train"), tmp_path)
    first, last = re.search(r"loss: (\S+) to (\S+)", printed).groups()
    assert float(last) < float(first)
    assert "Kernelwright leaves" not in printed


def test_generating_text(tmp_path):
    printed = follow(script_of("generate-text", leave_out="from_pretrained"), tmp_path)
    assert "Kernelwright leaves" not in printed


def test_building_a_dataset(tmp_path):
    follow(script_of("build-a-dataset"), tmp_path)
    (row,) = map(json.loads, (tmp_path / "pairs.jsonl").read_text().splitlines())
    assert [message["role"] for message in row["messages"]] == ["system", "user", "assistant"]
    assert "class ModelNew" in row["messages"][-1]["content"]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each relative link."""
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        file, _, anchor = target.partition("#")
        yield (page.parent / file).resolve() if file else page, anchor


def test_every_relative_link_resolves():
    broken = [
        f"{page.name}: {file.name}#{anchor}"
        for page in PAGES
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_links_every_page():
    assert set() < set(PAGES[1:]) <= {file for file, _ in links(ROOT / "README.md")}
