"""Finds the classes and enumerators that lack a comment, of which Doxygen warns only in part: undescribed.py XML"""

import sys
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree


def is_described(element: ElementTree.Element) -> bool:
    return any(element.find(f"{length}description/para") is not None for length in ("brief", "detailed"))


def undescribed(folder: Path) -> Iterator[str]:
    for compound in ElementTree.parse(folder / "index.xml").iterfind("compound"):
        if compound.get("kind") not in ("namespace", "class", "struct"):
            continue
        name, page = compound.findtext("name"), ElementTree.parse(folder / f"{compound.get('refid')}.xml")
        if not all(map(is_described, page.iterfind("compounddef[@prot='public']"))):
            yield str(name)
        for enum in page.iterfind(".//memberdef[@kind='enum'][@prot='public']"):
            for value in enum.iterfind("enumvalue"):
                if not is_described(value):
                    yield f"{name}::{enum.findtext('name')}::{value.findtext('name')}"


if __name__ == "__main__":
    sys.exit("\n".join(f"error: {name} is not documented" for name in undescribed(Path(sys.argv[1]))) or None)
