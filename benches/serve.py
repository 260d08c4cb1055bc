"""A load test for any server of OpenAI's completions, such as `vkinfer serve` or llama-server.

    python3 benches/serve.py speed --port 8080
    python3 benches/serve.py soak --port 8080 --pid PID
    python3 benches/serve.py reuse --port 8080
    python3 benches/serve.py schema --port 8080

It calls 127.0.0.1 alone, and needs only Python's own library.
"""

import argparse
import http.client
import json
import os
import random
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Json = dict[str, Any]
WORDS = ["time", "year", "way", "day", "man", "thing", "world", "life", "hand", "part", "child", "eye", "place", "work"]
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "hobbies": {"type": "array", "items": {"type": "string", "maxLength": 40}, "minItems": 2, "maxItems": 4},
    },
    "required": ["name", "age", "hobbies"],
    "additionalProperties": False,
}


@dataclass
class Reply:
    started: float = field(default_factory=time.perf_counter)
    # When each piece of text came.
    times: list[float] = field(default_factory=list)
    text: str = ""
    usage: Json = field(default_factory=dict)


class Server:
    def __init__(self, port: int) -> None:
        self.port = port
        self.model = json.loads(self.get("/v1/models"))["data"][0]["id"]

    def connect(self) -> closing[http.client.HTTPConnection]:
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=1800))

    def get(self, path: str) -> str:
        with self.connect() as connection:
            connection.request("GET", path)
            return connection.getresponse().read().decode()

    def events(self, path: str, body: Json, most: int | None) -> Iterator[Json]:
        """Hangs up after the `most` events."""
        body = {"model": self.model, "stream": True, "stream_options": {"include_usage": True}, **body}
        with self.connect() as connection:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
            if most == 0:
                return
            with connection.getresponse() as response:
                if response.status != 200:
                    raise RuntimeError(f"{path} gave {response.status}: {response.read().decode()}")
                lines = (line.removeprefix(b"data: ").strip() for line in response if line.startswith(b"data: "))
                for count, line in enumerate(lines, 1):
                    if line != b"[DONE]":
                        yield json.loads(line)
                    if count == most:
                        return

    def stream(self, path: str, body: Json, most_events: int | None = None) -> Reply:
        reply = Reply()
        for event in self.events(path, body, most_events):
            reply.usage = event.get("usage") or reply.usage
            for choice in event["choices"]:
                if text := choice.get("text") or choice.get("delta", {}).get("content"):
                    reply.times.append(time.perf_counter())
                    reply.text += text
        return reply

    def complete(self, prompt: str, tokens: int, most_events: int | None = None) -> Reply:
        # At temperature 0 such a prompt makes a model loop, which drafts would guess, as they cannot guess real text.
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 2, "min_p": 0, "ignore_eos": True}
        return self.stream("/v1/completions", body, most_events)


def words(count: int) -> str:
    """Each is one token in most vocabularies, and no two texts share a prefix worth caching."""
    return " ".join(random.choices(WORDS, k=count))


def speed(server: Server, options: argparse.Namespace) -> bool:
    """First-token time, time between tokens and throughput, for each number of clients."""

    def client(_: int) -> list[Reply]:
        return [server.complete(words(options.prompt), options.tokens) for _ in range(options.rounds)]

    server.complete(words(options.prompt), 4)
    print("| clients | first token, median | between tokens, median | and 99th percentile | tokens/s |")
    print("| --- | --- | --- | --- | --- |")
    for count in options.clients:
        started = time.perf_counter()
        with ThreadPoolExecutor(count) as pool:
            replies = [reply for some in pool.map(client, range(count)) for reply in some]
        rate = sum(reply.usage["completion_tokens"] for reply in replies) / (time.perf_counter() - started)
        first = statistics.median(reply.times[0] - reply.started for reply in replies)
        gaps = sorted(b - a for reply in replies for a, b in zip(reply.times, reply.times[1:], strict=False))
        middle, worst = (1000 * gaps[int(share * len(gaps))] for share in (0.5, 0.99))
        print(f"| {count} | {1000 * first:.0f} ms | {middle:.1f} ms | {worst:.1f} ms | {rate:.1f} |", flush=True)
    return True


def soak(server: Server, options: argparse.Namespace) -> bool:
    """Many short requests, a tenth of them hung up. It reads the server's memory from /proc, so it needs Linux."""

    def is_lost(number: int) -> bool:
        if number % 10 == 0:
            server.complete(words(40), 1000, most_events=random.randrange(3))
            return False
        try:
            return bool(server.complete(words(40), 8).usage.get("completion_tokens") != 8)
        except (OSError, RuntimeError, KeyError, http.client.HTTPException) as error:
            print(error, file=sys.stderr)
            return True

    lost = 0
    part = options.requests // 5
    process = Path(f"/proc/{options.pid}")
    print("| requests | lost | resident MiB | descriptors | positions in use |\n| --- | --- | --- | --- | --- |")
    for done in range(part, options.requests + 1, part):
        with ThreadPoolExecutor(64) as pool:
            lost += sum(pool.map(is_lost, range(part)))
        # The last hang-ups take a step to be noticed.
        time.sleep(1)
        resident = int((process / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
        descriptors = len(list((process / "fd").iterdir()))
        metrics = dict(line.rsplit(" ", 1) for line in server.get("/metrics").splitlines() if " " in line)
        used = metrics.get("vkinfer_kv_cache_used_tokens", "-")
        print(f"| {done} | {lost} | {resident:.1f} | {descriptors} | {used} |", flush=True)
    return lost == 0


def reuse(server: Server, _: argparse.Namespace) -> bool:
    """Five conversations take turns. Prints how much of each later prompt was cached."""
    conversations = [[{"role": "user", "content": words(1000)}] for _ in range(5)]
    shares = []
    for turn in range(4):
        for messages in conversations:
            reply = server.stream("/v1/chat/completions", {"messages": messages, "max_tokens": 16})
            if turn > 0:
                shares.append(reply.usage["prompt_tokens_details"]["cached_tokens"] / reply.usage["prompt_tokens"])
            messages.append({"role": "assistant", "reasoning_content": words(50), "content": words(5)})
            messages.append({"role": "user", "content": words(5)})
    print(f"of {len(shares)} later prompts, {min(shares):.1%} to {max(shares):.1%} was reused")
    return True


def is_person(text: str) -> bool:
    try:
        person = json.loads(text)
        texts = [person["name"], *person["hobbies"]]
        is_typed = isinstance(person["age"], int) and all(isinstance(it, str) and len(it) <= 40 for it in texts)
        return is_typed and len(person) == 3 and 0 <= person["age"] <= 120 and 2 <= len(person["hobbies"]) <= 4
    except (ValueError, KeyError, TypeError):
        return False


def schema(server: Server, _: argparse.Namespace) -> bool:
    """Twenty hot replies with a schema, and in turn with them twenty without."""
    question = {"role": "user", "content": "Invent a person. Answer in JSON, with a name, an age and hobbies."}
    formats = {"with": {"type": "json_schema", "json_schema": {"schema": PERSON}}, "without": {"type": "text"}}
    replies: dict[str, list[Reply]] = {name: [] for name in formats}
    for seed in range(20):
        for name, form in formats.items():
            body = {"messages": [question], "temperature": 1.5, "seed": seed, "max_tokens": 200}
            replies[name].append(server.stream("/v1/chat/completions", {**body, "response_format": form}))
    for name, some in replies.items():
        valid = sum(is_person(reply.text) for reply in some)
        tokens = sum(reply.usage["completion_tokens"] for reply in some)
        rate = tokens / sum(reply.times[-1] - reply.started for reply in some)
        print(f"{name} the schema: {valid} of {len(some)} keep to it, at {rate:.1f} tokens/s")
    return all(is_person(reply.text) for reply in replies["with"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    tests = parser.add_subparsers(required=True)
    for test in (speed, soak, reuse, schema):
        flags = tests.add_parser(test.__name__, help=test.__doc__)
        flags.set_defaults(test=test)
        flags.add_argument("--port", type=int, default=8080)
        if test is speed:
            flags.add_argument("--clients", type=int, nargs="+", default=[1, 8, 32])
            flags.add_argument("--prompt", type=int, default=16, help="words in a prompt")
            flags.add_argument("--tokens", type=int, default=64, help="tokens in a reply")
            flags.add_argument("--rounds", type=int, default=2, help="requests of each client")
        if test is soak:
            flags.add_argument("--pid", type=int, required=True, help="the server's process")
            flags.add_argument("--requests", type=int, default=10_000)
    options = parser.parse_args()
    try:
        sys.exit(0 if options.test(Server(options.port), options) else 1)
    except (OSError, RuntimeError) as error:
        sys.exit(f"error: the server on port {options.port}: {error}")


if __name__ == "__main__":
    main()
