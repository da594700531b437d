"""Uses the installed package, and prints as JSON the session's provider and the files that the process has loaded.

Each argument is a library to load for the whole process, as MPI is: `before:NAME` or `after:NAME` the exchange.
"""

import asyncio
import ctypes
import json
import os
import sys
from pathlib import Path

ADDRESS = os.environ.get("COFAB_TEST_HOST", "127.0.0.1") + ":0"
LARGE = bytes(range(256)) * 1024


def load(when: str) -> dict[str, str | None]:
    """Gives the file that each name led to."""
    found: dict[str, str | None] = {}
    for name in (each.removeprefix(when) for each in sys.argv[1:] if each.startswith(when)):
        try:
            library = ctypes.CDLL(name, ctypes.RTLD_GLOBAL)
        except OSError:
            found[name] = None
        else:
            link_map = ctypes.cast(library._handle, ctypes.POINTER(ctypes.c_char_p))
            found[name] = link_map[1].decode()
    return found


async def exchange() -> str:
    import cofab

    async def reverse(call: cofab.Call, argument: memoryview) -> bytes:
        return bytes(argument)[::-1]

    async with (
        cofab.Runtime(connect_timeout=60, peer_timeout=60) as near,
        cofab.Runtime(connect_timeout=60, peer_timeout=60) as far,
        cofab.Server(far) as server,
    ):
        listener = far.listen(ADDRESS)
        client = await near.connect(listener.address)
        peer = await listener.accept()
        for message in (b"hello", LARGE):
            _, received = await asyncio.gather(client.send(message), peer.receive())
            assert received == message

        target = bytearray(len(LARGE))
        exposed = far.register(target, access="remote_write")
        await client.write(near.register(bytearray(LARGE)), cofab.RemoteRegion(bytes(exposed.remote())))
        await exposed.revoke()
        assert target == LARGE

        server.add("reverse", reverse)
        server.serve(listener)
        async with cofab.Channel(near, listener.address) as channel:
            assert await channel.call("reverse", memoryview(LARGE)) == LARGE[::-1]
            try:
                await channel.call("missing", b"")
            except cofab.Error:
                return client.provider
        raise AssertionError("a call to a missing method succeeded")


if __name__ == "__main__":
    others = load("before:")
    provider = asyncio.run(exchange())
    mapped = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    files = sorted(name for name in mapped if name.startswith("/"))
    print(json.dumps({"provider": provider, "files": files, "others": others | load("after:")}))
