"""Builds the portable wheel. `./dev wheel` runs this, with the Python whose prefix has the compiler."""

import argparse
import json
import os
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import mesonpy
from elftools.elf.elffile import ELFFile

TOOLS = Path(sys.prefix)
STRIP = "x86_64-conda-linux-gnu-strip"
FILTER = "libcofab-rdma.so"
# The packages, other than libfabric and GCC, whose code is in the wheel.
INCLUDED = ["asio", "cli11", "fmt", "libsodium", "liburing", "nanobind", "nlohmann_json"]
DT_SYMBOLIC = 16


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True)


def only(directory: Path, pattern: str) -> Path:
    (found,) = directory.glob(pattern)
    return found


def package_files(prefix: Path, name: str) -> Path:
    """The package as it was downloaded, with its licences, and without this prefix written into its libraries."""
    record = json.loads(only(prefix / "conda-meta", f"{name}-[0-9]*.json").read_text())
    files = Path(record["extracted_package_dir"])
    if not files.is_dir():
        sys.exit(f"micromamba's cache no longer has {name}: remove {prefix}, and try again")
    return files


def make_private(library: Path) -> None:
    """Without a name nothing else is bound to it, and DT_SYMBOLIC keeps its own calls from another libfabric."""
    with library.open("r+b") as file:
        dynamic = ELFFile(file).get_section_by_name(".dynamic")
        index = [tag.entry.d_tag for tag in dynamic.iter_tags()].index("DT_SONAME")
        file.seek(dynamic["sh_offset"] + index * dynamic["sh_entsize"])
        file.write(struct.pack("<q", DT_SYMBOLIC))


def add_libfabric(package: Path, libraries: Path) -> None:
    library = libraries / "libcofab-fabric.so"
    shutil.copy(package / "lib/libfabric.so.1", library)
    run(STRIP, library)
    for name in ("librdmacm.so.1", "libefa.so.1", "libibverbs.so.1", "libnl-3.so.200"):
        run("patchelf", "--replace-needed", name, FILTER, library)
    for name in ("libnl-route-3.so.200", "libatomic.so.1"):  # It takes nothing from these.
        run("patchelf", "--remove-needed", name, library)
    run("patchelf", "--force-rpath", "--set-rpath", "$ORIGIN", library)
    make_private(library)


def add_licences(libfabric: Path, licences: Path) -> None:
    shutil.copytree(libfabric / "info/licenses", licences / "libfabric")
    for name in INCLUDED:
        shutil.copytree(package_files(TOOLS, name) / "info/licenses", licences / name)
    shutil.copytree(TOOLS / "share/licenses/libstdc++", licences / "libstdc++")
    # conda-forge's package has only the exception to it.
    shutil.copy("/usr/share/common-licenses/GPL-3", licences / "libstdc++")


def complete(tree: Path, build: Path, libfabric: Path) -> None:
    libraries = tree / "cofab.libs"
    libraries.mkdir()
    shutil.copy(build / "python/wheel" / FILTER, libraries)
    extension = only(tree, "cofab/_native.*.so").rename(tree / "cofab/_native.abi3.so")
    run(STRIP, extension, libraries / FILTER)
    run("patchelf", "--remove-rpath", libraries / FILTER)
    # auditwheel finds the other libraries by the second directory, and then removes it.
    run("patchelf", "--force-rpath", "--set-rpath", f"$ORIGIN/../{libraries.name}:{TOOLS}/lib", extension)
    add_libfabric(libfabric, libraries)
    add_licences(libfabric, only(tree, "*.dist-info") / "licenses")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--libfabric", type=Path, required=True, help="the prefix of the libfabric to bundle")
    parser.add_argument("--glibc", required=True)
    parser.add_argument("--jobs", required=True)
    parser.add_argument("directory", type=lambda name: Path(name).resolve())
    parser.add_argument("options", nargs="*", help="Meson's")
    given = parser.parse_args()

    os.chdir(Path(__file__).parents[2])
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        settings = {"build-dir": str(given.build), "setup-args": given.options, "compile-args": f"-j{given.jobs}"}
        run("wheel", "unpack", "--dest", scratch / "tree", scratch / mesonpy.build_wheel(name, settings))
        tree = only(scratch, "tree/*")
        complete(tree, given.build, package_files(given.libfabric, "libfabric1"))
        run("wheel", "pack", "--dest-dir", scratch, tree)
        run("wheel", "tags", "--remove", "--abi-tag", "abi3", only(scratch, "*.whl"))
        platform = f"manylinux_{given.glibc.replace('.', '_')}_x86_64"
        run("auditwheel", "repair", "--only-plat", "--plat", platform, "-w", given.directory, only(scratch, "*.whl"))


if __name__ == "__main__":
    main()
