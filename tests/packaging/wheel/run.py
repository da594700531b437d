"""Audits the wheel, and runs it on hosts that have and lack libraries. `./dev wheel-test` runs this.

It installs under the current directory. A second run there, with --in-guest, uses that on an RDMA device.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import traceback
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from elftools.elf.elffile import ELFFile

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("wheel", type=Path)
parser.add_argument(
    "--python", type=Path, nargs="+", required=True, help="prefixes, of which the first is for the rest"
)
parser.add_argument("--old-libfabric", type=Path, required=True, help="the prefix of one that cofab cannot use")
parser.add_argument("--rdma-core", type=Path, required=True, help="the prefix of one for the oldest glibc")
parser.add_argument("--in-guest", action="store_true")
GIVEN = parser.parse_args()

HERE = Path(__file__).parent
SCRATCH = Path.cwd()
OLDEST_GLIBC = Path(sys.prefix, "x86_64-conda-linux-gnu/sysroot/lib64")
DEBIAN = Path("/usr/lib/x86_64-linux-gnu")
HOSTS_LIBFABRIC = (DEBIAN / "libfabric.so.1").resolve()
RDMA_CORE = ["libibverbs.so.1", "librdmacm.so.1", "libefa.so.1", "libnl-3.so.200", "libnl-route-3.so.200"]
TIME_LIMIT = 300 if GIVEN.in_guest else 120
Words = tuple[str | Path, ...]


def bind(source: Path, target: Path | str | None = None) -> Words:
    return "--ro-bind", source, target or source


@dataclass(frozen=True)
class Host:
    """A root with one Python, and the wheel installed for it."""

    python: Path
    mounts: Words

    @property
    def site(self) -> Path:
        return SCRATCH / f"site-{self.python.name}"

    def plus(self, *mounts: str | Path) -> "Host":
        return replace(self, mounts=self.mounts + mounts)

    def command(self, *arguments: str | Path, **variables: str) -> Words:
        inherited = {name: os.environ[name] for name in ("COFAB_SECRET", "COFAB_TEST_HOST") if GIVEN.in_guest}
        settings = {"PYTHONPATH": str(self.site), "HOME": str(SCRATCH)} | inherited | variables
        return (
            *("bwrap", "--die-with-parent", *self.mounts, "--proc", "/proc", *bind(Path("/sys"))),
            *("--dev-bind", "/dev", "/dev", "--bind", SCRATCH, SCRATCH, "--clearenv"),
            *(word for name, value in settings.items() for word in ("--setenv", name, value)),
            *(self.python / "bin/python", *arguments),
        )

    def run(self, *arguments: str | Path, status: int = 0, **variables: str) -> str:
        done = subprocess.run(self.command(*arguments, **variables), capture_output=True, text=True, timeout=TIME_LIMIT)
        assert done.returncode == status, f"status {done.returncode}:\n{done.stdout}{done.stderr}"
        assert status or not done.stderr, done.stderr  # Such as the dynamic linker's or rdma-core's complaints.
        return done.stdout

    def tool(self, *arguments: str, status: int = 0, **variables: str) -> Any:
        return json.loads(self.run("-m", "cofab", "--json", *arguments, status=status, **variables))

    def exchange(self, provider: str, *others: str) -> Any:
        report = json.loads(self.run(HERE / "exchange.py", *others, COFAB_PROVIDER=provider))
        assert report["provider"] == provider, report
        return report


def bare(python: Path) -> Host:
    """Has nothing but the oldest glibc that the wheel's name promises, and Python."""
    return Host(python, (*bind(OLDEST_GLIBC, "/lib64"), *bind(python), *bind(HERE), *bind(GIVEN.wheel)))


def debian(python: Path) -> Host:
    return Host(python, bind(Path("/")))


def with_rdma_core(host: Host, names: list[str]) -> Host:
    """Adds conda-forge's, which looks for its drivers in its own prefix. The verbs provider looks up localhost."""
    links = (word for name in names for word in bind(GIVEN.rdma_core / "lib" / name, f"/usr/lib64/{name}"))
    return host.plus(*links, *bind(GIVEN.rdma_core), *bind(Path("/etc/hosts")))


def loaded(report: Any, pattern: str) -> list[Path]:
    return [path for path in map(Path, report["files"]) if re.match(pattern, path.name)]


def is_on_its_own_libfabric(host: Host, report: Any) -> None:
    assert loaded(report, "libcofab-fabric") == [host.site / "cofab.libs/libcofab-fabric.so"], report
    assert loaded(report, "memfd:cofab-library"), report


def auditwheel_agrees_with_its_name() -> None:
    platform = re.fullmatch(r"cofab-[\d.]+-cp312-abi3-(manylinux_2_28_x86_64)\.whl", GIVEN.wheel.name)
    assert platform, GIVEN.wheel.name
    shown = subprocess.check_output([sys.executable, "-m", "auditwheel", "show", GIVEN.wheel], text=True)
    assert f'consistent with the following platform tag: "{platform[1]}"' in " ".join(shown.split()), shown


def each_library_has_its_licence() -> None:
    with zipfile.ZipFile(GIVEN.wheel) as wheel:
        files = [Path(each.filename) for each in wheel.infolist() if each.file_size]
    licensed = {path.parts[2] for path in files if path.parts[1] == "licenses"}
    bundled = {path.name.split("-")[0] for path in files if path.parts[0] == "cofab.libs"} - {"libcofab"}
    compiled_in = {"asio", "cli11", "fmt", "libstdc++", "nanobind", "nlohmann_json"}
    assert licensed == bundled | compiled_in | {"libfabric"}, licensed


def symbols(library: Path) -> set[str]:
    """Those that it exports, each with any version."""
    with library.open("rb") as file:
        elf = ELFFile(file)
        defines = elf.get_section_by_name(".gnu.version_d")
        names = {each["vd_ndx"]: next(aux).name for each, aux in defines.iter_versions()} if defines else {}
        versions = elf.get_section_by_name(".gnu.version").iter_symbols()
        return {
            f"{symbol.name}@{names[version['ndx']]}" if version["ndx"] in names else symbol.name
            for symbol, version in zip(elf.get_section_by_name(".dynsym").iter_symbols(), versions, strict=True)
            if symbol["st_shndx"] not in ("SHN_UNDEF", "SHN_ABS") and symbol["st_info"]["bind"] != "STB_LOCAL"
        }


def it_exports_only_its_entry_and_rdma_cores_names(host: Host) -> None:
    assert symbols(host.site / "cofab/_native.abi3.so") == {"PyInit__native"}
    # With a wrong version, a function would fail although the host has it.
    real = set().union(*(symbols(GIVEN.rdma_core / "lib" / name) for name in RDMA_CORE))
    ours = symbols(host.site / "cofab.libs/libcofab-rdma.so")
    assert "ibv_reg_mr@IBVERBS_1.1" in ours and ours <= real, ours - real


def pip_installs_it(host: Host) -> None:
    options = ("--no-index", "--no-cache-dir", "--root-user-action=ignore", "--disable-pip-version-check")
    host.run("-m", "pip", "install", *options, "--target", host.site, GIVEN.wheel)


def it_runs_on_a_bare_host(host: Host, provider: str) -> None:
    # Whatever is loaded later must not be given the wheel's libraries for these.
    later = ["libfabric.so.1", "libibverbs.so.1", "librdmacm.so.1"]
    report = host.exchange(provider, *(f"after:{name}" for name in later))
    is_on_its_own_libfabric(host, report)
    assert report["others"] == dict.fromkeys(later), report


def the_tool_runs_on_a_bare_host(host: Host) -> None:
    doctor = host.tool("doctor")
    assert doctor["settings"]["libfabric_bundled"], doctor
    assert doctor["settings"]["libfabric_file"] == str(host.site / "cofab.libs/libcofab-fabric.so"), doctor
    assert [test["passed"] for test in doctor["self_tests"]] == [True], doctor
    assert host.tool("check", "--local")["check"]["promises"]
    for provider in ("tcp", "shm"):
        figures = host.tool("perf", "write", "--local", "--verify", "--duration", "0.1", "--provider", provider)
        assert figures["provider"] == provider, figures
    assert not host.tool("doctor", "--provider", "verbs", status=1)["devices"]


def it_takes_the_hosts_libfabric(host: Host) -> None:
    report = host.exchange("tcp")
    assert loaded(report, "libfabric|libcofab-fabric") == [HOSTS_LIBFABRIC], report
    settings = host.tool("doctor")["settings"]
    assert not settings["libfabric_bundled"] and Path(settings["libfabric_file"]).resolve() == HOSTS_LIBFABRIC, settings


def it_takes_the_libfabric_that_the_process_has(host: Host) -> None:
    theirs = GIVEN.rdma_core / "lib/libfabric.so.1"
    report = host.exchange("tcp", f"before:{theirs}")
    assert loaded(report, "libfabric|libcofab-fabric") == [theirs.resolve()], report


def it_passes_over_a_libfabric_that_is_too_old(host: Host) -> None:
    directory = GIVEN.old_libfabric / "lib"
    is_on_its_own_libfabric(host, host.exchange("tcp", f"before:{directory}/libfabric.so.1"))
    assert "is libfabric 1.15" in host.run("-m", "cofab", "doctor", LD_LIBRARY_PATH=str(directory))


def a_later_libfabric_is_not_given_ours(host: Host) -> None:
    theirs = GIVEN.rdma_core / "lib/libfabric.so.1"
    report = host.plus(*bind(GIVEN.rdma_core)).exchange("tcp", f"after:{theirs}", "after:libfabric.so.1")
    is_on_its_own_libfabric(host, report)
    assert report["others"]["libfabric.so.1"] == str(theirs), report


def its_libfabric_talks_to_another_hosts(near: Host, far: Host) -> None:
    listen = far.command("-m", "cofab", "--json", "doctor", "--listen", "127.0.0.1:0", "--provider", "tcp")
    with subprocess.Popen(listen, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout
            address = json.loads(server.stdout.readline())["listening"]
            assert [test["passed"] for test in near.tool("doctor", address)["self_tests"]] == [True]
        finally:
            server.kill()


def it_uses_the_device(host: Host, libfabric: str, *rdma_core: Path) -> None:
    report = host.exchange("verbs")
    assert len(loaded(report, "libfabric|libcofab-fabric")) == 1 and loaded(report, libfabric), report
    for name in ("libibverbs", "librdmacm", "librxe"):
        (file,) = loaded(report, name)
        assert any(map(file.is_relative_to, rdma_core)), report


def the_doctor_names_the_missing_library(host: Host) -> None:
    doctor = host.tool("doctor", status=1)
    assert {device["name"] for device in doctor["devices"] if device["ports"]} == {"rxe0", "rxe1"}, doctor
    assert "but no librdmacm.so.1" in str(doctor) and "but no libibverbs" not in str(doctor), doctor


Test = tuple[str, Callable[[], None]]


def case(where: str, test: Callable[..., None], *arguments: object) -> Test:
    return f"{test.__name__.replace('_', ' ')} {where}".strip(), partial(test, *arguments)


def tests_on_this_host(python: Path) -> Iterator[Test]:
    yield case("", auditwheel_agrees_with_its_name)
    yield case("", each_library_has_its_licence)
    for host in map(bare, GIVEN.python):
        version = subprocess.check_output([host.python / "bin/python", "--version"], text=True).strip()
        yield case(f"({version})", pip_installs_it, host)
        for provider in ("tcp", "shm"):
            yield case(f"({version}, {provider})", it_runs_on_a_bare_host, host, provider)
        yield case(f"({version})", the_tool_runs_on_a_bare_host, host)
    yield case("", it_exports_only_its_entry_and_rdma_cores_names, bare(python))
    yield case("", it_takes_the_hosts_libfabric, debian(python))
    yield case("", it_takes_the_libfabric_that_the_process_has, debian(python))
    yield case("", it_passes_over_a_libfabric_that_is_too_old, debian(python))
    yield case("", a_later_libfabric_is_not_given_ours, bare(python))
    yield case("", its_libfabric_talks_to_another_hosts, bare(python), debian(python))


def tests_in_the_guest(python: Path) -> Iterator[Test]:
    yield case("with Debian's libfabric", it_uses_the_device, debian(python), "libfabric", DEBIAN)
    # This rdma-core is older than the one that the wheel's libfabric was built for, and lacks some of its functions.
    masked = debian(python).plus(*bind(Path(os.devnull), HOSTS_LIBFABRIC))
    yield case("with only Debian's rdma-core", it_uses_the_device, masked, "libcofab-fabric", DEBIAN)
    oldest = with_rdma_core(bare(python), RDMA_CORE)
    places = Path("/usr/lib64"), GIVEN.rdma_core
    yield case("with only rdma-core, on the oldest glibc", it_uses_the_device, oldest, "libcofab-fabric", *places)
    partly = with_rdma_core(bare(python), [name for name in RDMA_CORE if "rdmacm" not in name])
    yield case("", the_doctor_names_the_missing_library, partly)


def main() -> int:
    passed = failed = 0
    for name, test in (tests_in_the_guest if GIVEN.in_guest else tests_on_this_host)(GIVEN.python[0]):
        try:
            test()
        except Exception:
            failed += 1
            print(f"FAILED {name}\n{traceback.format_exc()}", flush=True)
        else:
            passed += 1
            print("ok", name, flush=True)
    print(f"{passed} passed, {failed} failed, 0 skipped")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
