"""Trees of arrays, between two peers and over a mesh. test_torch.py has PyTorch's."""

import asyncio
import json
import time
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
from support import ANY_PORT, MIB, can_resize, cancel_repeatedly, connect, make_meshes, pattern, started, until

import cofab

ASYNCIO_ONLY = True
MAGIC = b"cofab tree 1\n"


def sample():
    large = pattern(3 * MIB).view(np.int32).reshape(768, -1)
    return {
        "arrays": [large, large.T, large[::2, 1::3], np.asfortranarray(large[:4, :5]), np.broadcast_to(7.5, (3, 4))],
        "kinds": (np.array(True), np.zeros((0, 3)), np.array([1j]), np.array([1, 2], ">u2"), np.array(["é", "abc"])),
        "times": np.array(["2020-01-01"], "M8[D]"),
        3: {
            None: None,
            "plain": [True, -(2**70), 0.1, float("inf"), "\ud800é", b"\0\xff", 2j, np.float16(1.5), (), {}],
        },
    }


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, dict):
        assert list(got) == list(expected)
        assert_same(list(got.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for one, other in zip(got, expected, strict=True):
            assert_same(one, other)
    elif isinstance(expected, np.ndarray):
        assert got.dtype == expected.dtype and np.array_equal(got, expected)
    else:
        assert got == expected


async def move(pair, tree, **options):
    return (await asyncio.gather(pair[0].send_tensors(tree), pair[1].receive_tensors(**options)))[1]


@pytest.mark.rdma
async def test_a_tree_arrives_as_it_was(pair):
    assert_same(await move(pair, sample()), sample())
    for lone in (np.arange(3), None, "text"):
        assert_same(await move(pair, lone), lone)


async def test_stored_headers_keep_their_meaning(pair):
    await pair[0].send(MAGIC + b'[4096,[["numpy","int16",2,[2],false]],["dict",["a",["array",0]],[1,["tuple",0.5]]]]')
    await pair[0].send(b"\1\0\2\0")
    assert_same(await pair[1].receive_tensors(), {"a": np.array([1, 2], np.int16), 1: (0.5,)})


async def test_small_arrays_share_a_message_and_large_ones_are_cut_to_the_limit(make_runtime, pair):
    many = [np.full(100, number) for number in range(2000)]
    assert_same(await move(pair, many), many)
    assert pair[0].stats()["messages_sent"] == 2
    limited = await connect(make_runtime(), make_runtime(max_message_size=100_000).listen(ANY_PORT))
    assert_same(await move(limited, sample()), sample())


async def test_into_is_filled_in_place_with_its_plain_values(pair):
    point = namedtuple("point", "array number")
    room = np.zeros((1024, 1024), np.int32)
    into = OrderedDict(step=0, strided=room[::2, ::2], turned=np.zeros((3, 2)).T, more=[point(np.zeros(2), 0)])
    values = pattern(MIB).view(np.int32).reshape(512, 512)
    sent = {"more": [(np.ones(2), 4)], "step": 9, "strided": values, "turned": np.arange(6.0).reshape(2, 3)}
    array = into["more"][0].array
    assert await move(pair, sent, into=into) is into
    assert (into["step"], into["more"][0].number, array.tolist()) == (9, 4, [1, 1])
    assert np.array_equal(room[::2, ::2], values) and not room[1::2].any()
    assert np.array_equal(into["turned"], sent["turned"])


@pytest.mark.parametrize("size", [8, MIB])
async def test_tied_arrays(pair, size):
    one = pattern(size)
    tied = await move(pair, [one, one[:]])
    assert tied[0] is tied[1] and pair[0].stats()["bytes_sent"] < size + 200
    apart = await move(pair, [one, one], into=[np.zeros(size, np.uint8), np.zeros(2 * size, np.uint8)[::2]])
    assert np.array_equal(apart[0], one) and np.array_equal(apart[1], one)
    shared = np.zeros(size, np.uint8)
    await move(pair, [one, one.copy()], into=[shared, shared[:]])
    assert np.array_equal(shared, one)
    with pytest.raises(ValueError, match=r"tree\[0\] and tree\[1\] are one tensor here"):
        await move(pair, [one, ~one], into=[shared, shared])


@pytest.mark.parametrize(
    ("second", "words"),
    [
        ({"b": [np.zeros(4, np.float32)]}, r"tree\['b'\]\[0\] is float64\[4\] at the sender, and float32\[4\] here"),
        ({"b": [np.zeros((2, 2))]}, r"\[0\] is float64\[4\] at the sender, and float64\[2, 2\] here"),
        ({"b": [None]}, r"\[0\] is an array at the sender, and a plain value here"),
        ({"b": []}, r"tree\['b'\] is 1 long at the sender, and 0 long here"),
        ({}, r"tree\['b'\] is a list or tuple at the sender, and missing here"),
        ({"b": [np.zeros(4)], "c": 1}, r"tree\['c'\] is missing at the sender"),
        ({"b": [np.frombuffer(bytes(32))]}, r"\[0\] is read-only"),
        ({"b": [np.broadcast_to(0.0, 4)]}, r"\[0\] is expanded"),
    ],
)
async def test_a_mismatch_names_its_key_writes_nothing_and_loses_nothing(pair, second, words):
    sent, first = {"a": pattern(MIB), "b": [np.ones(4)]}, np.zeros(MIB, np.uint8)
    sending = await started(pair[0].send_tensors(sent))
    with pytest.raises(cofab.InvalidArgument, match=words):
        await pair[1].receive_tensors(into={"a": first} | second)
    assert not first.any()
    assert_same(await pair[1].receive_tensors(), sent)
    await sending


async def test_what_cannot_be_sent_is_named_and_nothing_leaves(pair):
    endless = []
    endless.append(endless)
    for tree, kind, words in [
        ({"a": [np.ones(2), {1, 2}]}, TypeError, r"tree\['a'\]\[1\] is a set"),
        ({(1, 2): 0}, TypeError, r"has the key \(1, 2\)"),
        ([np.array([None])], ValueError, r"tree\[0\] has the dtype object"),
        ([np.zeros(1, "i4,f8")], ValueError, "objects or fields"),
        ([np.ma.array([1], mask=[1])], ValueError, "masked"),
        (endless, ValueError, "holds itself"),
        ("x" * 17 * MIB, ValueError, "put the large ones in arrays"),
    ]:
        with pytest.raises(kind, match=words):
            await pair[0].send_tensors(tree)
    assert await move(pair, 1) == 1


def header(layouts, node=("array", 0), limit=4096):
    return MAGIC + json.dumps([limit, layouts, node]).encode()


BAD_HEADERS = [
    (b"an ordinary message", "not from send_tensors"),
    (MAGIC + b"\xff", "not valid"),
    (MAGIC + b"[" * 100_000, "not valid"),
    (MAGIC + b" " * 17 * MIB, "may have"),
    (header([], json.loads('["list",' * 70 + "0" + "]" * 70)), "levels deep"),
    (header([], None, limit=0), "not valid"),
    (header([]), "differ"),
    (header([], ["dict", [2**70, 0]]), "no known kind"),
    (header([], ["scalar", "O", "AAAAAAAAAAA="]), "not valid"),
    (header([["os", "uint8", 1, [1], False]]), "no valid dtype"),
    (header([["numpy", "uint8", 1, [-1], False]]), "no valid dtype"),
    (header([["numpy", "object", 8, [1], False]]), "dtype 'object'"),
    (header([["numpy", "float64", 1, [8], False]]), "items of 1 bytes"),
    (header([["numpy", "uint8", 1, [2**40], False]]), "max_bytes is"),
    (header([["numpy", "uint8", 1, [2**62] * 64, False]]), "max_bytes is"),
    (header([["numpy", "uint8", 1, [0, 2**62, 2**62], False]]), "tree "),
]


async def test_a_peers_header_is_not_trusted(pair):
    for message, words in BAD_HEADERS:
        sending = await started(pair[0].send(message))
        with pytest.raises(cofab.InvalidArgument, match=words):
            await pair[1].receive_tensors()
        assert await pair[1].receive() == message
        await sending
    for size in (MIB - 1, MIB + 1):
        await pair[0].send(header([["numpy", "uint8", 1, [MIB], False]], limit=MIB))
        with pytest.raises(cofab.InvalidArgument, match=f"has {size} bytes, and not {MIB}"):
            await asyncio.gather(pair[0].send(bytes(size)), pair[1].receive_tensors())


async def test_trees_and_messages_that_start_together_keep_their_order(pair):
    trees = [[pattern(MIB + number), pattern(2 * MIB)] for number in range(2)]
    sends = [pair[0].send_tensors(trees[0]), pair[0].send_tensors(trees[1]), pair[0].send(b"last"), pair[0].close()]
    sending = asyncio.gather(*sends)
    receiving = asyncio.gather(pair[1].receive_tensors(), pair[1].receive_tensors())
    await asyncio.sleep(0)
    with pytest.raises(cofab.InvalidArgument, match="receive_tensors is waiting"):
        await pair[1].receive()
    assert_same(await receiving, trees)
    assert await pair[1].receive() == b"last"
    await sending


async def test_both_ends_may_send_before_they_receive(pair):
    async def swap(peer):
        await peer.send_tensors([pattern(3 * MIB), pattern(MIB)])
        return await peer.receive_tensors()

    assert_same(*await asyncio.gather(*map(swap, pair)))


async def send_half(pair):
    """The header of two arrays and the first of them. The second is left to the test."""
    await pair[0].send(header([["numpy", "uint8", 1, [4096], False]] * 2, ["list", ["array", 0], ["array", 1]]))
    await pair[0].send(b"\1" * 4096)


async def test_a_cancelled_receive_loses_nothing_unless_it_had_written(pair):
    await cancel_repeatedly(await started(pair[1].receive_tensors()))
    await send_half(pair)
    await pair[1].wait_readable()
    receiving = await started(pair[1].receive_tensors())
    await until(lambda: getattr(pair[1]._lane.unfinished_tree, "has_begun", False))
    await cancel_repeatedly(receiving)
    await pair[0].send(b"\2" * 4096)
    assert [array[0] for array in await pair[1].receive_tensors()] == [1, 2]

    into = [np.zeros(4096, np.uint8) for _ in range(2)]
    await send_half(pair)
    receiving = await started(pair[1].receive_tensors(into=into))
    await until(into[0].all)
    await cancel_repeatedly(receiving)
    await pair[0].send(b"\2" * 4096)
    with pytest.raises(cofab.Failure, match="a tree was lost"):
        await pair[1].receive_tensors(into=into)
    assert not into[1].any() and await move(pair, 5) == 5


async def test_a_sender_that_gives_up_is_heard_and_has_its_memory_back(pair):
    memory = bytearray(8 * MIB)
    sending = await started(pair[0].send_tensors([np.frombuffer(memory, np.uint8)]))
    await until(lambda: pair[0].stats()["messages_sent"])
    await cancel_repeatedly(sending)
    del sending
    await pair[0].send(bytes(8))
    with pytest.raises(cofab.Failure, match="gave up in the middle"):
        await pair[1].receive_tensors()
    assert await pair[1].receive() == bytes(8)
    assert can_resize(memory)


async def test_a_peer_that_closes_in_a_tree_is_no_clean_end(pair):
    await send_half(pair)
    await pair[0].close()
    with pytest.raises(cofab.Failure, match="gave up in the middle"):
        await pair[1].receive_tensors()


@pytest.mark.rdma
async def test_a_broadcast_fills_trees_or_makes_them(make_runtime):
    meshes = make_meshes(make_runtime, 3)
    tree = {"step": 3, "large": pattern(2 * MIB)[::2], "small": [np.arange(n) for n in range(50)]}
    into = {"step": 0, "large": np.zeros(MIB, np.uint8), "small": [np.zeros(n, int) for n in range(50)]}
    large = into["large"]
    got = await asyncio.gather(
        *(mesh.broadcast(own, root=1) for mesh, own in zip(meshes, (into, tree, None), strict=True))
    )
    assert got[0] is into and got[1] is tree and into["large"] is large
    assert_same([into, got[2]], [tree, tree])


async def test_a_broadcast_takes_regions(make_runtime):
    runtimes = [make_runtime() for _ in range(2)]
    meshes, arrays = make_meshes(iter(runtimes).__next__, 2), (pattern(MIB), np.zeros(MIB, np.uint8))
    source, target = (runtime.register(array) for runtime, array in zip(runtimes, arrays, strict=True))
    await asyncio.gather(meshes[0].broadcast(source), meshes[1].broadcast([target[:5], target[5:]]))
    assert np.array_equal(*arrays)


async def test_a_broadcast_that_one_member_refuses_fails_on_all_and_writes_nothing(make_runtime):
    meshes, kept = make_meshes(make_runtime, 3), np.zeros(4)

    async def failures(*trees, roots=(0, 0, 0)):
        calls = (mesh.broadcast(tree, root=root) for mesh, tree, root in zip(meshes, trees, roots, strict=True))
        return [str(each) for each in await asyncio.gather(*calls, return_exceptions=True)]

    told = await failures({"w": np.ones(4)}, {"w": kept}, {"w": np.zeros(5)})
    assert all("tree['w'] is float64[4] at the sender" in each for each in told) and "member 2" in told[0]
    assert all("is a set" in each for each in await failures({"w": set()}, {"w": kept}, None))
    assert all("from root" in each for each in await failures(np.ones(4), kept, np.ones(4), roots=(0, 0, 2)))
    assert not kept.any()
    await asyncio.gather(*(mesh.broadcast(tree) for mesh, tree in zip(meshes, (np.ones(4), kept, None), strict=True)))
    assert kept.all()


async def test_a_broadcast_names_the_member_that_is_lost(make_runtime):
    meshes = make_meshes(make_runtime, 3)
    await asyncio.gather(*(mesh.barrier() for mesh in meshes))
    calls = [await started(mesh.broadcast(np.ones(4))) for mesh in meshes[:2]]
    meshes[2].abort()
    for call in calls:
        with pytest.raises(cofab.PeerLost, match=r"(member|rank) 2"):
            await call


@pytest.mark.parametrize("passes", range(6))
async def test_a_broadcast_that_is_cancelled_at_any_step_leaves_nobody_waiting(make_runtime, passes):
    first, second = make_meshes(make_runtime, 2)
    await asyncio.gather(first.barrier(), second.barrier())
    staying, leaving = [await started(mesh.broadcast(pattern(MIB))) for mesh in (first, second)]
    for _ in range(passes):
        time.sleep(0.002)  # The step ends while its task cannot hear of it.
        await asyncio.sleep(0)
    time.sleep(0.002)
    leaving.cancel()
    outcome, _ = await asyncio.gather(staying, leaving, return_exceptions=True)
    assert isinstance(outcome, np.ndarray | cofab.PeerLost)
