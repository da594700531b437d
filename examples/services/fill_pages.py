#!/usr/bin/env python3
"""Fills scattered pages of an array from the C++ page_store under a deadline, and reuses them the moment it is up.

page_store serve --public --listen 127.0.0.1:7471
fill_pages.py 127.0.0.1:7471 --pages 4096 --deadline-ms 5
"""

import argparse
import asyncio
import sys

import numpy as np

import cofab

PAGE_SIZE = 4096


async def fill_pages(address: str, count: int, deadline: float, rounds: int) -> None:
    chance = np.random.default_rng()
    keys = chance.integers(1, 2**63, count, dtype=np.uint64)
    # A PyTorch tensor on the CPU is registered in the same way.
    cache = np.zeros((2 * count, PAGE_SIZE // 8), np.uint64)

    async with cofab.Runtime() as rt, cofab.Channel(rt, address, max_wait=2) as store:
        region = rt.register(cache, access="remote_read_write")
        cache[:count] = keys[:, np.newaxis]
        await store.call("put", keys, lend=cofab.Loan.pages(region, np.arange(count) * PAGE_SIZE, PAGE_SIZE))

        filled = late = 0
        for _ in range(rounds):
            cache[:] = 0
            slots = chance.permutation(len(cache))[:count]
            loan = cofab.Loan.pages(region, slots * PAGE_SIZE, PAGE_SIZE)
            try:
                async with asyncio.timeout(deadline):
                    hits = np.frombuffer(await store.call("get", keys, lend=loan), np.bool_)
            except TimeoutError:
                late += 1
                cache[:] = 0  # The pages are ours again.
                await store.call("get")  # Its reply comes behind anything that the server was still writing.
                if cache.any():
                    raise RuntimeError("a page was written after its deadline") from None
            else:
                filled += int(hits.sum())
                if not (cache[slots[hits]] == keys[hits, np.newaxis]).all():
                    raise RuntimeError("a page came back with the wrong contents")
        print(f"{filled} pages filled and checked; {late} of {rounds} calls ran out of time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("server", help="HOST:PORT")
    parser.add_argument("--pages", type=int, default=4096, help="pages a call (default: 4096)")
    parser.add_argument("--deadline-ms", type=float, default=20, help="for each call (default: 20)")
    parser.add_argument("--rounds", type=int, default=20, help="calls (default: 20)")
    given = parser.parse_args()
    if given.pages < 1 or given.rounds < 1 or not given.deadline_ms >= 0:
        parser.error("--pages and --rounds must be at least 1, and --deadline-ms at least 0")
    try:
        asyncio.run(fill_pages(given.server, given.pages, given.deadline_ms / 1000, given.rounds))
    except cofab.Error as failure:
        sys.exit(f"fill_pages: {failure}")


if __name__ == "__main__":
    main()
