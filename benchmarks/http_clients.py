"""Throughput of many HTTP clients, as a share of the same requests made in process.

One loaded model serves every mode, in alternating order, and the clients run in a process of their own.
"""

import argparse
import json
import multiprocessing
import statistics
import threading
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial


def body(client: int, tokens: int, stream: bool) -> dict:
    question = f"Write a long story about the number {client}."
    usage = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    limits = {"max_tokens": tokens, "min_tokens": tokens, "temperature": 0}
    return {"messages": [{"role": "user", "content": question}]} | limits | usage


def throughput(ask: Callable[[dict], int], bodies: list[dict]) -> float:
    began = time.perf_counter()
    with ThreadPoolExecutor(len(bodies)) as threads:
        return sum(threads.map(ask, bodies)) / (time.perf_counter() - began)


def over_http(url: str, payload: dict) -> int:
    with urllib.request.urlopen(url, json.dumps(payload).encode()) as response:
        replies = [json.loads(line.removeprefix(b"data: ")) for line in response if b"{" in line]
    return replies[-1]["usage"]["completion_tokens"]


def main() -> None:
    import uvicorn

    from endpoint.dialects.openai import chat as openai_chat
    from endpoint.events import collect
    from endpoint.server import create_app
    from endpoint.settings import load_settings

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=4)
    args = parser.parse_args()

    app = create_app(args.model, load_settings(args.model))
    server = uvicorn.Server(uvicorn.Config(app, port=0, log_config=None, access_log=False))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    app.state.backend.wait()
    ready = app.state.backend.ready()
    url = f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}/v1/chat/completions"

    def in_process(payload: dict) -> int:
        (reply,) = collect(ready.service.stream(openai_chat.parse(payload, ready.deployment).requests))
        return reply.samples[0].finished.generated_tokens

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients:

        def measure(mode: str, tokens: int) -> float:
            bodies = [body(client, tokens, mode == "HTTP, streamed") for client in range(args.clients)]
            if mode == "in process":
                return throughput(in_process, bodies)
            return clients.submit(throughput, partial(over_http, url), bodies).result()

        rates: dict[str, list[float]] = {"HTTP": [], "in process": [], "HTTP, streamed": []}
        for mode in rates:
            measure(mode, 2)
        for number in range(args.rounds):
            for mode in reversed(rates) if number % 2 else rates:
                rates[mode].append(measure(mode, args.tokens))
    server.should_exit = True
    thread.join()

    print("| Mode | Tokens/s | Share of in process (range of rounds) |\n|---|---|---|")
    for mode, measured in rates.items():
        shares = [ours / base for ours, base in zip(measured, rates["in process"], strict=True)]
        share = f"{statistics.median(shares):.0%} ({min(shares):.0%} to {max(shares):.0%})"
        print(f"| {mode} | {statistics.median(measured):.0f} | {share} |")


if __name__ == "__main__":
    main()
