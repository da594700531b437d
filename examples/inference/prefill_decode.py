#!/usr/bin/env python3
"""Splits prefill and decode of a small random Llama over two processes, with a paged KV cache.

The decoder lends free pages to each request, and the prefiller fills them layer by layer. The decoder abandons some
requests halfway and gives their pages to the next at once. Its tokens must be those of one process.
"""

import argparse
import multiprocessing
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

from cofab import sync

LAYERS, HEADS, HEAD_SIZE, VOCABULARY = 4, 2, 32, 1000
PAGE_TOKENS, PAGES, NEW_TOKENS = 16, 32, 8
PAGE_BYTES = 2 * PAGE_TOKENS * HEADS * HEAD_SIZE * 4  # Keys and values, as float32.


def make_model(device: str) -> Any:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=4 * HEAD_SIZE,
        intermediate_size=256,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        num_key_value_heads=HEADS,
        initializer_range=0.2,  # Large enough for each token to depend on the whole prompt.
        eos_token_id=None,
    )
    return LlamaForCausalLM(config).to(device).eval().requires_grad_(False)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def prefiller(decoder: Connection, device: str) -> None:
    model = make_model(device)
    staging = torch.zeros(PAGES * PAGE_TOKENS, 2, HEADS, HEAD_SIZE, device=device)
    with sync.Runtime() as rt, sync.Server(rt, max_handlers=1) as server:
        source = rt.register(staging)

        def prefill(call: sync.Call, argument: memoryview) -> Iterator[bytes]:
            prompt = torch.tensor(np.frombuffer(argument, np.int64), device=device)
            pages = np.arange(pages_for(len(prompt)))
            for number, layer in enumerate(model(prompt[None], use_cache=True).past_key_values.layers):
                staging[: len(prompt)] = torch.cat([layer.keys, layer.values]).permute(2, 0, 1, 3)
                call.write_batch(source, pages * PAGE_BYTES, number * len(pages) + pages, PAGE_BYTES)
                yield b"layer done"

        listener = rt.listen("127.0.0.1:0")
        server.add("prefill", prefill)
        server.serve(listener)
        decoder.send(listener.address)
        decoder.poll(None)  # Until the decoder has gone.


def decode(model: Any, layers: Any, prompt: Any) -> list[int]:
    """`layers` holds the pages of all but the last token of the prompt."""
    cache, tokens = DynamicCache(), [int(prompt[-1])]
    for number, pages in enumerate(layers):
        keys, values = pages.flatten(0, 1)[: len(prompt) - 1].permute(1, 2, 0, 3)
        cache.update(keys[None], values[None], number)
    for _ in range(NEW_TOKENS):
        last = torch.tensor([tokens[-1:]], device=layers.device)
        tokens.append(int(model(last, past_key_values=cache).logits[0, -1].argmax()))
    return tokens[1:]


def decoder(model: Any, address: str, device: str, requests: int) -> None:
    pool = torch.zeros(LAYERS, PAGES, PAGE_TOKENS, 2, HEADS, HEAD_SIZE, device=device)
    chance = np.random.default_rng(0)
    free, served = list(chance.permutation(PAGES)), 0
    with sync.Runtime() as rt, sync.Channel(rt, address) as channel:
        region = rt.register(pool, access="remote_write")
        for request in range(requests):
            prompt = chance.integers(VOCABULARY, size=chance.integers(20, 200))
            pages = [free.pop() for _ in range(pages_for(len(prompt) - 1))]
            offsets = (np.arange(LAYERS)[:, np.newaxis] * PAGES + pages).ravel() * PAGE_BYTES
            loan = sync.Loan.pages(region, offsets, PAGE_BYTES)
            for _ in channel.stream("prefill", prompt[:-1], lend=loan, timeout=60):
                if request % 3 == 0:
                    break  # Its user has left. The pages are ours again, though the prefiller had more to write.
            else:
                tokens = decode(model, pool[:, pages], prompt)
                whole = torch.tensor(prompt, device=device)[None]
                alone = model.generate(whole, max_new_tokens=NEW_TOKENS, do_sample=False)[0, len(prompt) :].tolist()
                if tokens != alone:
                    raise RuntimeError(f"request {request} gave {tokens}, and one process gives {alone}")
                served += 1
            free += pages
    print(f"{served} requests gave the same tokens as one process, and {requests - served} were abandoned")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu", help="cpu or cuda (default: cpu)")
    parser.add_argument("--requests", type=int, default=12, help="default: 12")
    given = parser.parse_args()
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=prefiller, args=(theirs, given.device)).start()
    theirs.close()
    with ours:
        decoder(make_model(given.device), ours.recv(), given.device, given.requests)


if __name__ == "__main__":
    main()
