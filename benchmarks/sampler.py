"""Whole requests through a server, with telecine's sampling kernels and with vLLM's sampler.

Without a GPU the kernels run only under Triton's interpreter, and the figures mean nothing.
"""

import argparse
import json
import statistics
import tempfile
import time

from telecine import Client, Message, Query
from telecine.demo.local_server import local_server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--at-once", type=int, nargs="+", default=[1, 16, 64, 256])
    args = parser.parse_args()
    story, written = [Message("Tell a very long story.")], {"max_tokens": args.tokens}
    queries = {
        "one letter": Query(story, choices=["A", "B", "C", "D"]),
        "greedy": Query(story, **written),
        "top-k 20, top-p 0.8": Query(story, **written, temperature=0.7, top_k=20, top_p=0.8),
    }
    for sampler in "vllm", "auto":
        with (
            tempfile.TemporaryDirectory() as cache,
            local_server(args.model, "--sampler", sampler, "--cache-dir", cache) as server,
            Client(server.address) as client,
        ):
            for kind, query in queries.items():
                for count in args.at_once:
                    rates = []
                    for _ in range(3):
                        started = time.perf_counter()
                        results = list(client.evaluate([query] * count, count))
                        tokens = sum(each.answer.receipt.generated_tokens for each in results)
                        rates.append(tokens / (time.perf_counter() - started))
                    row = {"sampler": results[0].answer.receipt.sampler, "kind": kind}
                    row |= {"at_once": count, "tokens_per_second": statistics.median(rates)}
                    print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
