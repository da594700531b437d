"""What is compared with what, and the target for each. Rows that name the same contender share its runs."""

from dataclasses import dataclass, replace

from chart import size_label
from contenders import (
    Best,
    Contender,
    Program,
    PythonPeer,
    Sum,
    Ucx,
    asio,
    bare_ring,
    capnp,
    cofab,
    footprint,
    grpc,
    libfabric,
    over_links,
    service,
    switched_broadcast,
)

KIB = 1024
MIB = 1024 * KIB


@dataclass(frozen=True)
class Row:
    """One figure of `ours`. The target bounds its ratio to `theirs` or, without one, the figure itself.

    Where the contenders run several sizes, the row is that of the worst ratio from `from_size` on.
    """

    name: str
    work: str
    figure: str
    ours: Contender
    against: str = ""
    theirs: Contender | None = None
    at_least: float | None = None
    at_most: float | None = None
    from_size: int = 0
    most_runs: int | None = None


def bounds(at_least: float | None = None, at_most: float | None = None) -> tuple[float | None, float | None]:
    return at_least, at_most


def round_trips() -> list[Row]:
    ours, by_hand = cofab("latency --size 64"), libfabric("latency --size 64")
    crowded = cofab("latency --size 64 --idle-sessions 999")
    work = "64 B round trip, median"
    last = f"{work}, the last of 1,000 sessions"
    return [
        Row("latency", work, "median_us", ours, "hand-written", by_hand, at_most=1.03),
        Row("latency-ucx", "64 B round trip, mean", "mean_us", ours, "UCX", Ucx("tag_lat", 64), at_most=1.1),
        Row("latency-asio", work, "median_us", ours, "Asio TCP", asio("latency --size 64")),
        Row("latency-last", last, "median_us", crowded, "hand-written", by_hand, at_most=1.05),
        Row("latency-crowded", last, "median_us", crowded, "the only session", ours, at_most=1.5),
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
    singly, in_flight = "rpc --size 64", "rpc --size 64 --depth 64"
    many, single = cofab(in_flight), libfabric("rate --size 64")
    one, message = cofab(singly), cofab("latency --size 64")
    near, near_message = (cofab(f"{test} --size 64", provider="shm") for test in ("rpc", "latency"))
    items, messages = service(f"stream --size {64 * KIB}"), cofab(f"rate --size {64 * KIB}")
    work, alone = "64 B calls, 64 in flight", "64 B call, median"
    rows = [
        Row("rpc-rate", work, "per_second", many, "one `fi_send` each", single, at_least=10),
        Row("rpc-grpc", work, "per_second", many, "gRPC", grpc(in_flight), at_least=20),
        Row("rpc-capnp", work, "per_second", many, "Cap'n Proto", capnp(in_flight)),
        Row("rpc-latency", alone, "median_us", one, "a message's round trip", message, at_most=1.1),
        Row("rpc-latency-grpc", alone, "median_us", one, "gRPC", grpc(singly)),
        Row("rpc-latency-capnp", alone, "median_us", one, "Cap'n Proto", capnp(singly)),
        Row("rpc-shm", "shm: 64 B call, mean", "mean_us", near, "a message's round trip", near_message, at_most=1.3),
        Row("rpc-stream", "A stream of 64 KiB items", "bytes_per_second", items, "messages", messages, at_least=0.9),
    ]
    for way in ("encode", "decode"):
        coded, copied = (Program("benchmarks/encoding", f"{mode} --size 100000") for mode in (way, "memcpy"))
        work = f"A vector of 100,000 structs without padding, {way}d"
        rows.append(Row(f"rpc-{way}", work, "bytes_per_second", coded, "`memcpy`", copied, at_least=0.8))
    work = "64 B call, p99, beside a frozen client"
    rows.append(Row("rpc-frozen", work, "p99_us", service("frozen"), "alone", service("alone"), at_most=2))
    for name, label, microseconds in (("1ms", "1 ms", 1000), ("100us", "100 us", 100)):
        # Long enough for the queue to settle.
        over, peak = (service(f"{mode} --size {microseconds}", duration_scale=4) for mode in ("overload", "peak"))
        work = f"Calls of {label} answered in time, when 10 times too many are offered"
        rows.append(Row(f"rpc-overload-{name}", work, "per_second", over, "at its peak", peak, at_least=0.9))
    work = "The server's resident memory after that overload, to before"
    return [*rows, Row("rpc-overload-memory", work, "resident_growth", over, at_most=1.1)]


STREAMS = {"write": "remote writes", "read": "remote reads", "rate": "messages"}


def small_transfers() -> list[Row]:
    def row(test: str, least: float) -> Row:
        arguments, work = f"{test} --size 64 --depth 64", f"64 B {STREAMS[test]}, 64 in flight"
        return Row(f"small-{test}", work, "per_second", cofab(arguments), "hand-written", libfabric(arguments), least)

    return [row("write", 12), row("read", 10)]


def bulk() -> list[Row]:
    figure = "bytes_per_second"
    every_size = [4 * KIB, 16 * KIB, 64 * KIB, 128 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB, 64 * MIB]
    rows = []
    for test, what in STREAMS.items():
        for size in [MIB, 16 * MIB] if test == "read" else every_size:
            arguments, work = f"{test} --size {size}", f"{size_label(size)} {what}"
            name = f"bulk-{test}-{size // MIB}m" if size >= MIB else f"bulk-{test}-{size // KIB}k"
            rows.append(Row(name, work, figure, cofab(arguments), "hand-written", libfabric(arguments), at_least=0.95))
    batch = "write --size 4096 --batch 10000"
    work = "A batch of 10,000 scattered 4 KiB writes"
    return [
        *rows,
        Row("bulk-ucx", "1 MiB messages", figure, cofab(f"rate --size {MIB}"), "UCX", Ucx("tag_bw", MIB)),
        Row("batch", work, figure, cofab(batch), "one `fi_write` each", libfabric(batch), at_least=1.5),
    ]


# Where the way that bytes travel changes: frames, RMA, rendezvous and chunks.
BOUNDARIES = (16 * KIB, 24 * KIB, 128 * KIB, MIB)
# A frame's headers take some of its 16 KiB, hence the wide step below each boundary.
SWEEP_SIZES = sorted(
    {1, 16, *(4**power for power in range(4, 14))}
    | {8 * KIB, 32 * KIB, 512 * KIB, 2 * MIB}
    | {edge + step for edge in BOUNDARIES for step in (-KIB // 2, 0, 1)}
)


def sweeps() -> list[Row]:
    """Their runs also make the chart of bandwidth against size."""
    rows = []
    for test, what in STREAMS.items():
        arguments = f"{test} --size {','.join(map(str, SWEEP_SIZES))}"
        ours, by_hand = cofab(arguments, duration_scale=0.25), libfabric(arguments, duration_scale=0.25)
        work = f"{what.capitalize()} of 4 KiB to 64 MiB"
        rows.append(
            Row(f"sweep-{test}", work, "bytes_per_second", ours, "hand-written", by_hand, 0.95, from_size=4 * KIB)
        )
    return rows


def shared_memory() -> list[Row]:
    def row(name: str, work: str, figure: str, arguments: str, theirs: Contender, **target: float) -> Row:
        ours = cofab(arguments, provider="shm")
        other = "a bare ring" if theirs == floor else "libfabric's shm"
        against = {Ucx: "UCX", Best: "UCX at its best"}.get(type(theirs), other)
        return Row(f"shm-{name}", f"shm: {work}", figure, ours, against, theirs, *bounds(**target))

    def by_hand(arguments: str) -> Program:
        return libfabric(arguments, provider="shm")

    def large(name: str, size: int) -> Row:
        best = Best(tuple(Ucx("tag_bw", size, transports) for transports in ("sm", "posix")))
        return row(name, f"{size_label(size)} messages", bandwidth, f"rate --size {size}", best, at_least=1)

    trip, stream, writes = "latency --size 64", "rate --size 64", "write --size 64 --depth 64"
    floor = bare_ring(trip)
    trips, messages, puts = (Ucx(test, 64, "sm") for test in ("tag_lat", "tag_bw", "ucp_put_bw"))
    rate, bandwidth = "per_second", "bytes_per_second"
    idle = footprint("idle --sessions 100 --provider shm", duration_scale=10)
    opening, on_tcp = footprint("open --sessions 100 --provider shm"), footprint("open --sessions 100")
    return [
        row("latency", "64 B round trip, mean, `use_awaiter`", "mean_us", f"{trip} --awaiter", trips, at_most=0.9),
        row("latency-floor", "64 B round trip, mean, `use_awaiter`", "mean_us", f"{trip} --awaiter", floor),
        row("latency-awaitable", "64 B round trip, mean", "mean_us", trip, trips, at_most=1),
        row("rate", "64 B messages, `use_awaiter`", rate, f"{stream} --awaiter", messages, at_least=2),
        row("rate-awaitable", "64 B messages, one `co_await` each", rate, stream, messages, at_least=1),
        row("rate-try", "64 B messages, `try_send`", rate, f"{stream} --try", by_hand(stream), at_least=3),
        row("small-write", "64 B writes, 64 in flight, `use_awaiter`", rate, f"{writes} --awaiter", puts, at_least=1),
        row("small-write-awaitable", "64 B writes, 64 in flight", rate, writes, puts),
        large("bulk-ucx", MIB),
        large("bulk-ucx-64m", 64 * MIB),
        *(
            row(f"bulk-{test}", f"1 MiB {what}", bandwidth, arguments, by_hand(arguments), at_least=0.9)
            for test, what in STREAMS.items()
            for arguments in [f"{test} --size {MIB}"]
        ),
        Row("shm-open", "shm: CPU time to open a session", "open_cpu_us", opening, "on tcp", on_tcp, at_most=3),
        Row("shm-idle", "shm: CPU use with 100 idle sessions", "cpu_percent", idle, at_most=0.5),
    ]


def costs() -> list[Row]:
    few, many = footprint("open --sessions 100"), footprint("open --sessions 1000")
    memory = "Resident memory a session, of 1,000"
    rows = [
        Row("sessions-memory", memory, "resident_bytes", many, at_most=256 * KIB),
        Row("sessions-pinned", "Registered memory a session, of 1,000", "pinned_bytes", many, at_most=32 * KIB),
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


def broadcasts() -> list[Row]:
    seven, one = (switched_broadcast(receivers, 64 * MIB, "1gbit") for receivers in (7, 1))
    work = "A broadcast of 64 MiB to 7 members, over links"
    return [Row("broadcast", work, "mean_us", seven, "to 1", one, at_most=1.3)]


def rails() -> list[Row]:
    link, figure = "1gbit", "bytes_per_second"
    rows = []
    for test, what in STREAMS.items():
        arguments = f"{test} --size {64 * MIB}"
        one = over_links(arguments, link)
        for name, links, rates, least in (
            ("2", "2 links", [link] * 2, 1.9),
            ("4", "4 links", [link] * 4, 3.6),
            ("unequal", "2 links, one ten times slower", [link, "100mbit"], 1),
        ):
            ours = over_links(arguments, *rates)
            rows.append(Row(f"rails-{test}-{name}", f"64 MiB {what}, {links}", figure, ours, "1 link", one, least))
        # A link is as full with shorter transfers, which take less time to measure.
        rates = ["800mbit", "200mbit", "800mbit"]
        each = Sum(tuple(over_links(f"{test} --size {4 * MIB}", rate) for rate in rates))
        work, ours = f"64 MiB {what}, links of 800, 200 and 800 Mbit/s", over_links(arguments, *rates)
        rows.append(Row(f"rails-{test}-sum", work, figure, ours, "the sum of each alone", each, at_least=0.95))
    beside = over_links(f"beside --size {64 * MIB}", link)
    down, silent = (over_links(f"{how} --size {256 * KIB}", link, link) for how in ("down", "silent"))
    rows += [
        Row("rails-down", "The standstill when a link is set down", "standstill_us", down, at_most=50_000),
        Row("rails-silent", "The standstill when a link falls silent", "standstill_us", silent, at_most=1_000_000),
        Row("rails-beside", "64 B round trip, p99, beside a saturating write", "p99_us", beside, at_most=20_000),
    ]
    for size in (4 * KIB, 256 * KIB):
        many, alone = (footprint(f"expose --size {size} --sessions {count}") for count in (1000, 1))
        work = f"A request that exposes and drops {size_label(size)}, with 1,000 sessions"
        rows.append(Row(f"rails-expose-{size // KIB}k", work, "mean_us", many, "with one", alone, at_most=2))
        ours, apart = (footprint(f"{mode} --size {size}") for mode in ("notice", "write-then-send"))
        work = f"A {size_label(size)} write with a notice, and its echo"
        rows.append(Row(f"rails-notice-{size // KIB}k", work, "mean_us", ours, "a write, then a send", apart))
    return rows


def blocks() -> list[Row]:
    lent, sliced, exposed, allocated = (
        Program("benchmarks/blocks", f"{mode} --size {4 * KIB}")
        for mode in ("lend-block", "lend-slice", "expose-block", "expose-region")
    )
    lending, exposing = "A pool's block of 4 KiB, lent to a call", "A pool's block of 4 KiB, exposed and dropped"
    return [
        Row("block-lend", lending, "per_second", lent, "a slice of a region", sliced, at_least=0.95),
        Row("block-expose", exposing, "per_second", exposed, "a region each time", allocated, at_least=3),
    ]


def threads() -> list[Row]:
    offloaded, posted = (Program("benchmarks/threads", mode) for mode in ("offload", "post"))
    group, server = (Program("benchmarks/threads", f"{mode} --provider shm --depth 64") for mode in ("group", "server"))
    visit, work = "`offload` of an empty function, median", "shm: 64 B calls for each of a group's 2 threads"
    return [
        Row("threads-offload", visit, "median_us", offloaded, "`asio::post` there and back", posted, at_most=1.3),
        Row("threads-group", work, "per_second", group, "one `rpc::server`", server, at_least=0.95),
    ]


def waiting() -> list[Row]:
    rows = []
    for provider in "tcp", "shm":
        for name, where, mode, work_us, percent in (
            ("one", "on one CPU", "together", 1, None),
            ("two", "on two CPUs", "apart", 1, None),
            ("crowded", "on two busy CPUs", "crowded", 1, None),
            ("quota", "under a quota of half a CPU", "apart", 1, 50),
            ("quota-work", "with 100 us of work, under a quota of half a CPU", "apart", 100, 50),
        ):
            # Long enough for many of a quota's periods.
            ours = Program(
                "benchmarks/waiting", f"{mode} --size {work_us} --provider {provider}", 5, cpu_percent=percent
            )
            work = f"{provider}: a round trip {where}, mean"
            # A spin of over 250 us is never paused.
            for way, spin in ("spinning", 251), ("sleeping", 0):
                fixed = replace(ours, variables=(f"COFAB_SPIN={spin}",))
                rows.append(Row(f"spin-{provider}-{name}-{way}", work, "mean_us", ours, way, fixed, at_most=1.5))
    uring, epoll = (
        Program("benchmarks/waiting", "idle --size 1", 20, variables=(f"COFAB_EVENT_LOOP={kind}",))
        for kind in ("io_uring", "epoll")
    )
    work = "A round trip after an idle second, on io_uring, median"
    return [*rows, Row("wake", work, "median_us", uring, "on epoll", epoll, at_most=1.05)]


def python(form: str, beside_dask: float) -> list[Row]:
    def row(name: str, work: str, figure: str, test: str, against: str, theirs: Contender, **target: float) -> Row:
        ours = PythonPeer(f"{test} --provider tcp" if form == "tcp" else test)
        return Row(f"python-{form}-{name}", f"Python, {form}: {work}", figure, ours, against, theirs, *bounds(**target))

    large, huge, bandwidth = f"--size {16 * MIB}", f"--size {64 * MIB}", "bytes_per_second"
    zmq, streams, dask = (PythonPeer(test) for test in ("rate zmq", "latency streams", f"rate dask-tcp {huge}"))
    arrays, batch = (cofab(test, provider=form) for test in (f"rate {large}", "write --size 4096 --batch 10000"))
    return [
        row("rate", "64 B messages, one await each", "per_second", "rate cofab", "pyzmq", zmq, at_least=3),
        row("latency", "64 B round trip, median", "median_us", "latency cofab", "asyncio", streams, at_most=1),
        row("arrays", "16 MiB arrays", bandwidth, f"rate cofab {large}", "C++", arrays, at_least=0.9),
        row("batch", "10,000 pages of 4 KiB", bandwidth, "batch cofab --size 4096", "C++", batch, at_least=0.8),
        row("dask", "Dask, 64 MiB arrays", bandwidth, f"rate dask-cofab {huge}", "its TCP", dask, at_least=beside_dask),
    ]


def blocking() -> list[Row]:
    ours, socket, poll, empty = (
        PythonPeer(test, "blocking_peer.py") for test in ("cofab --provider tcp", "socket", "poll", "empty-call")
    )
    work = "Python, tcp: blocking 64 B round trip, median"
    return [
        Row("blocking-latency", work, "median_us", ours, "a socket", socket, at_most=1.5),
        Row("blocking-poll", "Python: polling a job", "median_us", poll, "an empty call", empty, at_most=10),
    ]


def tensors() -> list[Row]:
    def row(name: str, work: str, test: str, options: str, target: float) -> Row:
        ours, gloo = (PythonPeer(f"{test} {way}", "tensor_peer.py") for way in (f"cofab {options}", "gloo"))
        # A run takes many seconds, and is itself a median of several rounds.
        return Row(f"tensors-{name}", work, "bytes_per_second", ours, "Gloo", gloo, at_least=target, most_runs=1)

    weights = "1 GiB in 300 tensors to 3 workers"
    return [
        row("tcp", f"PyTorch, tcp: {weights}", "weights", "--provider tcp", 1.3),
        row("shm", f"PyTorch, shm: {weights}", "weights", "", 2),
        row("ray", "Ray, shm: 256 MiB between actors", "ray", "", 1.5),
    ]


ROWS = [
    *round_trips(),
    *small_messages(),
    *calls(),
    *small_transfers(),
    *bulk(),
    *sweeps(),
    *costs(),
    *shared_memory(),
    *rails(),
    *broadcasts(),
    *blocks(),
    *threads(),
    *waiting(),
    *python("tcp", beside_dask=1.2),
    *python("shm", beside_dask=2),
    *blocking(),
    *tensors(),
]

# The README's chart, and the manual's table.
BESIDE_UCX = {
    "shm-latency": "One host: 64 B round trip",
    "shm-rate": "One host: 64 B messages",
    "shm-small-write": "One host: 64 B remote writes",
    "shm-bulk-ucx": "One host: 1 MiB messages",
    "latency-ucx": "TCP: 64 B round trip",
    "rate-ucx": "TCP: 64 B messages, which cofab packs",
    "bulk-ucx": "TCP: 1 MiB messages",
}
IN_MANUAL = [
    *BESIDE_UCX,
    *("latency", "rate-try", "small-write", "shm-latency-awaitable", "shm-bulk-ucx-64m"),
    *(f"sweep-{test}" for test in STREAMS),
    *("rpc-rate", "rpc-grpc", "rpc-capnp", "rpc-latency-grpc", "rpc-latency-capnp", "rpc-shm"),
    *("sessions-pinned", "timer-sending-large", "rails-write-sum", "broadcast"),
    *("threads-offload", "threads-group"),
    *(f"python-tcp-{name}" for name in ("rate", "latency")),
    *("blocking-latency", "tensors-tcp", "tensors-shm", "tensors-ray"),
]
