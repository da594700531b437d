"""What is compared with what, and the target for each. Rows that name the same contender share its runs."""

from dataclasses import dataclass

from contenders import Contender, Program, Ucx, asio, cofab, footprint, libfabric

KIB = 1024
MIB = 1024 * KIB


@dataclass(frozen=True)
class Row:
    """One figure of `ours`. The target bounds its ratio to `theirs` or, without one, the figure itself."""

    name: str
    work: str
    figure: str
    ours: Contender
    against: str = ""
    theirs: Contender | None = None
    at_least: float | None = None
    at_most: float | None = None


def round_trips() -> list[Row]:
    ours, by_hand = cofab("latency --size 64"), libfabric("latency --size 64")
    crowded = cofab("latency --size 64 --idle-sessions 1000")
    work = "64 B round trip, median"
    return [
        Row("latency", work, "median_us", ours, "hand-written", by_hand, at_most=1.10),
        Row("latency-p99", "64 B round trip, p99", "p99_us", ours, "hand-written", by_hand, at_most=1.25),
        Row("latency-ucx", work, "median_us", ours, "UCX", Ucx("tag_lat", 64)),
        Row("latency-asio", work, "median_us", ours, "Asio TCP", asio("latency --size 64")),
        Row("latency-crowded", f"{work}, 1,000 idle sessions", "median_us", crowded, "none idle", ours, at_most=1.5),
    ]


def small_messages() -> list[Row]:
    awaited, tried = cofab("rate --size 64"), cofab("rate --size 64 --try")
    threaded = cofab("rate --size 64 --threads 2")
    single, packed = libfabric("rate --size 64"), libfabric("rate --size 64 --batch 128")
    work = "64 B messages, one `co_await` each"
    return [
        Row("rate", work, "per_second", awaited, "one `fi_send` each", single, at_least=25),
        Row("rate-ucx", work, "per_second", awaited, "UCX", Ucx("tag_bw", 64), at_least=25),
        Row("rate-try", "64 B messages, `try_send`", "per_second", tried, "128 a `fi_send`", packed, at_least=0.7),
        Row("rate-threads", f"{work}, 2 threads at each end", "per_second", threaded, "1 thread", awaited),
    ]


def calls() -> list[Row]:
    many, single = cofab("rpc --size 64 --depth 64"), libfabric("rate --size 64")
    one, message = cofab("rpc --size 64"), cofab("latency --size 64")
    return [
        Row("rpc-rate", "64 B calls, 64 in flight", "per_second", many, "one `fi_send` each", single, at_least=5),
        Row("rpc-latency", "64 B call, median", "median_us", one, "a message's round trip", message, at_most=1.1),
    ]


STREAMS = {"write": "remote writes", "read": "remote reads", "rate": "messages"}


def bulk() -> list[Row]:
    figure = "bytes_per_second"
    rows = []
    for size in (1, 16):
        for test, what in STREAMS.items():
            name, arguments = f"bulk-{test}-{size}m", f"{test} --size {size * MIB}"
            ours, by_hand = cofab(arguments), libfabric(arguments)
            rows.append(Row(name, f"{size} MiB {what}", figure, ours, "hand-written", by_hand, at_least=0.95))
    batch = "write --size 4096 --batch 10000"
    work = "A batch of 10,000 scattered 4 KiB writes"
    return [
        *rows,
        Row("bulk-ucx", "1 MiB messages", figure, cofab(f"rate --size {MIB}"), "UCX", Ucx("tag_bw", MIB)),
        Row("batch", work, figure, cofab(batch), "one `fi_write` each", libfabric(batch), at_least=1.5),
    ]


def shared_memory() -> list[Row]:
    def row(name: str, work: str, figure: str, arguments: str, extra: str = "", **target: float) -> Row:
        ours, by_hand = cofab(f"{arguments} {extra}", provider="shm"), libfabric(arguments, provider="shm")
        return Row(f"shm-{name}", f"shm: {work}", figure, ours, "hand-written", by_hand, **target)

    idle = footprint("idle --sessions 100 --provider shm", duration_scale=10)
    return [
        row("latency", "64 B round trip, median", "median_us", "latency --size 64", at_most=1.25),
        row("rate-try", "64 B messages, `try_send`", "per_second", "rate --size 64", "--try", at_least=3),
        *(
            row(test, f"1 MiB {what}", "bytes_per_second", f"{test} --size {MIB}", at_least=0.9)
            for test, what in STREAMS.items()
        ),
        Row("shm-idle", "shm: CPU use with 100 idle sessions", "cpu_percent", idle, at_most=0.5),
    ]


def costs() -> list[Row]:
    few, many = footprint("open --sessions 100"), footprint("open --sessions 1000")
    memory = "Resident memory a session, of 1,000"
    rows = [
        Row("sessions-memory", memory, "resident_bytes", many, at_most=256 * KIB),
        Row("sessions-pinned", "Registered memory a session, of 1,000", "pinned_bytes", many, at_most=256 * KIB),
        Row("sessions-memory-growth", memory, "resident_bytes", many, "of 100", few, at_most=1.5),
        Row("sessions-time-growth", "Time to open a session, of 1,000", "open_us", many, "of 100", few, at_most=1.5),
    ]
    for way in ("sending", "receiving"):
        for name, label, size in (("small", "64 B", 64), ("large", "1 MiB", MIB)):
            work = f"A 1 ms timer's lateness, p99, {way} {label} messages"
            rows.append(
                Row(f"timer-{way}-{name}", work, "p99_us", footprint(f"timer-{way} --size {size}"), at_most=500)
            )
    # Long enough to take in heartbeats.
    idle = footprint("idle --sessions 100", duration_scale=10)
    return [*rows, Row("idle", "CPU use with 100 idle sessions", "cpu_percent", idle, at_most=0.5)]


ROWS = [*round_trips(), *small_messages(), *calls(), *bulk(), *costs(), *shared_memory()]

# Where the way that bytes travel changes: frames, rendezvous and chunks.
BOUNDARIES = (16 * KIB, 128 * KIB, MIB)
# A frame's headers take some of its 16 KiB, hence the wide step below each boundary.
SWEEP_SIZES = sorted(
    {4**power for power in range(14)} | {edge + step for edge in BOUNDARIES for step in (-KIB // 2, 0, 1)}
)


def sweep_of(test: str) -> dict[str, Program]:
    arguments = f"{test} --size {','.join(map(str, SWEEP_SIZES))}"
    return {"cofab": cofab(arguments, duration_scale=0.2), "hand-written": libfabric(arguments, duration_scale=0.2)}
