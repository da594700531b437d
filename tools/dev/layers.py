#!/usr/bin/env python3
"""Checks that the library's includes are what the diagram in docs/architecture.md says, and form no cycle."""

import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# libfabric's code implements the layers that it includes. The layer above has this one way into it.
ASIDE = "fabric"
WAY_IN = ("session/runtime_core.cpp", "fabric/network.hpp")


def read_rows(root: Path) -> dict[str, int]:
    """Gives each folder the number of its row in the diagram, from the top."""
    diagram = (root / "docs/architecture.md").read_text().split("```")[1].splitlines()[1:]
    return {name: row for row, line in enumerate(diagram) for name in line.split("  ")[0].split(", ")}


def read_includes(root: Path) -> dict[str, list[str]]:
    """By file, under the names that includes use."""
    own_include = re.compile(r'^#include (?:"([^"]+)"|<(cofab/[^>]+)>)', re.MULTILINE)
    return {
        str(file.relative_to(root / top)): [
            quoted or public for quoted, public in own_include.findall(file.read_text())
        ]
        for top in ("runtime", "include")
        for file in sorted((root / top).rglob("*.[ch]pp"))
    }


def faults(rows: dict[str, int], includes: dict[str, list[str]]) -> Iterator[str]:
    def folder(file: str) -> str:
        return str(Path(file).parent)

    # The public headers, and what is compiled of them, are outside the layers.
    layered = [file for file in includes if folder(file) not in (".", "boost") and not file.startswith("cofab/")]
    for name in sorted(set(rows) ^ set(map(folder, layered))):
        yield f"the diagram and runtime/ disagree on whether there is a folder {name}"
    for file in layered:
        for header in includes[file]:
            here, there = folder(file), folder(header)
            if here == there or here not in rows or there not in rows or (file, header) == WAY_IN:
                continue
            if there == ASIDE or rows[there] <= rows[here]:
                yield f"runtime/{file} includes {header}, which is not in a layer that it may use"
    try:
        graphlib.TopologicalSorter(includes).prepare()
    except graphlib.CycleError as error:
        yield "these include each other: " + ", ".join(error.args[1])


def main() -> int:
    root = Path(sys.argv[1])
    found = list(faults(read_rows(root), read_includes(root)))
    print(*found, sep="\n", end="\n" if found else "")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
