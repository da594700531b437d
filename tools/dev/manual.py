"""Checks that the manual's links lead somewhere, and that it stays short enough to read: manual.py ROOT"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

MOST_WORDS = 17_000
GENERATED = re.compile(r"<!-- (\w+) -->.*?<!-- end of \1 -->", re.DOTALL)
CODE = re.compile(r"^```.*?^```|`[^`\n]*`", re.DOTALL | re.MULTILINE)
LINK = re.compile(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)")
HEADING = re.compile(r"^#+ (.*)$", re.MULTILINE)


def text_of(page: Path) -> str:
    return page.read_text(encoding="utf-8")


def anchors_of(page: Path) -> set[str]:
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in HEADING.findall(text_of(page))}


def faults(root: Path) -> Iterator[str]:
    pages = [root / "README.md", *sorted(root.glob("docs/*.md"))]
    words = sum(len(GENERATED.sub("", text_of(page)).split()) for page in pages)
    if words > MOST_WORDS:
        yield f"the README and docs/ have {words} words, and the limit is {MOST_WORDS}"
    for page in [*pages, root / "CHANGELOG.md"]:
        for file, anchor in LINK.findall(CODE.sub("", text_of(page))):
            target = page.parent / file if file else page
            if not target.exists():
                yield f"{page.relative_to(root)} links to {file}, which does not exist"
            elif anchor and anchor not in anchors_of(target):
                yield f"{page.relative_to(root)} links to {file}#{anchor}, which is no heading"


if __name__ == "__main__":
    sys.exit("\n".join(f"error: {fault}" for fault in faults(Path(sys.argv[1]))) or None)
