#!/usr/bin/env python3
"""Turns the C++ blocks of Markdown pages into two source files: extract.py PROGRAM SNIPPETS PAGE...

A block marked `cpp program` is a whole program. One marked `cpp global` stands at global scope, and the other `cpp`
blocks of a page share a namespace.
"""

import re
import sys
from pathlib import Path

BLOCK = re.compile(r"^```cpp *(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
HEADERS = ("cofab/cofab.hpp", "filesystem", "iomanip", "iostream")
PRELUDE = "".join(f"#include <{name}>\n" for name in HEADERS) + "using namespace std::chrono_literals;\n"


def main() -> None:
    program, snippets, *pages = map(Path, sys.argv[1:])
    programs: list[str] = []
    parts = [PRELUDE]
    for number, page in enumerate(pages):
        text = page.read_text(encoding="utf-8")
        for block in BLOCK.finditer(text):
            line = text.count("\n", 0, block.start()) + 2
            code = f'#line {line} "{page}"\n{block[2]}'
            if block[1] == "program":
                programs.append(code)
            else:
                parts.append(code if block[1] == "global" else f"namespace page_{number} {{\n{code}}}\n")
    if len(programs) != 1:
        sys.exit(f"extract.py: expected one block marked `cpp program`, and found {len(programs)}")
    program.write_text(programs[0], encoding="utf-8")
    snippets.write_text("".join(parts), encoding="utf-8")


if __name__ == "__main__":
    main()
