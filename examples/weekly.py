"""Three weeks of retraining, against two replicas behind nginx that customers keep calling.

Week one is promoted. Week two has shuffled labels, and the gate stops it. Week three goes out as a canary, through a
rolling restart, is promoted, and is rolled back. It needs `nginx`, and DATA/train.jsonl and DATA/test.jsonl with chats.

Usage: python examples/weekly.py MODEL.pt2 DATA
"""

import argparse
import itertools
import json
import os
import random
import socket
import subprocess
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
from openai import OpenAI, OpenAIError

NAME = "support"
FOLLOW_SECONDS = 5


def retrain(url, examples, held_out, baseline):
    """What a team runs each week. Returns the new model, unless it is worse than the baseline."""
    client = OpenAI(base_url=f"{url}/v1", api_key="unused")
    content = "".join(json.dumps(example) + "\n" for example in examples).encode()
    file = client.files.create(file=("train.jsonl", content), purpose="fine-tune")
    base = client.models.list().data[0].id
    job = client.fine_tuning.jobs.create(model=base, training_file=file.id, seed=0, hyperparameters={"n_epochs": 2})
    wait(lambda: client.fine_tuning.jobs.retrieve(job.id).finished_at, 24 * 3600, 1)
    if not (model := client.fine_tuning.jobs.retrieve(job.id).fine_tuned_model):
        raise SystemExit(f"The job {job.id} did not succeed")
    gate = subprocess.run(["lt-eval", url, "--data", held_out, "--model", model, "--baseline", baseline or base])
    if gate.returncode not in (0, 1):
        raise SystemExit("The gate could not measure")
    return None if gate.returncode else model


class Fleet:
    """Stands in for whatever runs your servers."""

    def __init__(self, package, folder, stack):
        self._package, self._folder, self._stack, self._servers = package, folder, stack, {}
        with ExitStack() as held:
            self._ports = [
                held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(3)
            ]
        self.url, *self.replicas = (f"http://127.0.0.1:{port}" for port in self._ports)
        (folder / "shared").mkdir()
        for index in 1, 2:
            self._start(index)
        site = (Path(__file__).parents[1] / "deploy/nginx.conf").read_text()
        for index, port in enumerate(self._ports):
            site = site.replace(f":800{index}", f":{port}")
        paths = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        config = f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {paths}\n{site} }}"
        (folder / "nginx.conf").write_text(config)
        self._run("nginx", ["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"], self.url)

    def restart_in_turn(self):
        for index in 1, 2:
            self._servers[index].terminate()
            self._servers[index].wait(60)
            self._start(index)
            time.sleep(2)  # nginx leaves a replica alone for a moment after it has failed

    def _start(self, index):
        flags = {"port": self._ports[index], "grpc-port": 0, "threads": max(1, os.cpu_count() // 2)}
        flags |= {"data-dir": self._folder / f"data-{index}", "adapter-dir": self._folder / "shared"}
        command = ["lt-serve", self._package, *(f"--{flag}={value}" for flag, value in flags.items())]
        self._servers[index] = self._run(f"replica-{index}", command, self.replicas[index - 1])

    def _run(self, title, command, url):
        def healthy():
            if process.poll() is not None:
                raise SystemExit(path.read_text())
            with suppress(httpx.TransportError):
                return httpx.get(f"{url}/health").is_success

        with (path := self._folder / f"{title}.log").open("ab") as log:
            process = self._stack.enter_context(subprocess.Popen(command, stderr=log))
        self._stack.callback(process.terminate)
        wait(healthy, 600)
        return process


class Customers(threading.Thread):
    """They never retry, so every failure shows."""

    def __init__(self, url, examples):
        super().__init__(daemon=True)
        self._client, self._examples = OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0), examples
        self.model, self.leave = self._client.models.list().data[0].id, threading.Event()
        self.answers, self.failures = [], []

    def run(self):
        for number, example in enumerate(itertools.cycle(self._examples)):
            if self.leave.wait(0.25):
                return
            model, began = self.model, time.monotonic()
            try:
                reply = self._client.chat.completions.create(
                    model=model, messages=example["messages"][:-1], max_tokens=8, user=f"customer-{number % 50}"
                )
                self.answers.append((model, began, time.monotonic(), reply.system_fingerprint))
            except OpenAIError as error:
                self.failures.append(error)


class Releases:
    """Changes the name, and notes when each set of versions may have answered."""

    def __init__(self, fleet):
        self._fleet, self._spans, self.numbers = fleet, [], {}

    def change(self, action, *arguments):
        began = time.monotonic()
        command = ["lt-admin", action, self._fleet.url, NAME, *arguments, "--json"]
        state = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=600).stdout)
        written = time.monotonic()
        self.numbers = {version["system_fingerprint"]: version["version"] for version in state["versions"]}
        self.serving = state["serving"]
        wait(self.followed, FOLLOW_SECONDS)
        print(f"{action}: both replicas serve {self.serving} after {time.monotonic() - written:.2f} s", flush=True)
        if self._spans:
            self._spans[-1][1] = time.monotonic()
        self._spans.append([began, float("inf"), self.serving])

    def followed(self):
        """By what each would answer with: asking under /v1/names would make it look at once."""
        cards = [httpx.get(f"{url}/v1/models/{NAME}").json() for url in self._fleet.replicas]
        marks = [[card.get("system_fingerprint"), card.get("canary_fingerprint")] for card in cards]
        return all([self.numbers.get(mark) for mark in pair if mark] == self.serving for pair in marks)

    def was_live(self, fingerprint, began, ended):
        number = self.numbers.get(fingerprint)
        return any(start <= ended and began <= end and number in live for start, end, live in self._spans)


def wait(done, seconds, pause=0.05):
    deadline = time.monotonic() + seconds
    while not done():
        if time.monotonic() > deadline:
            raise SystemExit(f"Gave up after {seconds} s")
        time.sleep(pause)


def read(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8-sig").split("\n") if line.strip()]


def mislabelled(examples):
    labels = random.Random(0).sample([example["messages"][-1] for example in examples], len(examples))
    return [{"messages": [*each["messages"][:-1], label]} for each, label in zip(examples, labels, strict=True)]


def three_weeks(fleet, customers, releases, examples, held_out):
    early = examples[: len(examples) // 2]
    print("Week 1", flush=True)
    if not (model := retrain(fleet.url, early, held_out, None)):
        raise SystemExit("Week 1 is worse than the base")
    releases.change("promote", model, "--note", "week 1")
    customers.model = NAME

    print("Week 2", flush=True)
    if retrain(fleet.url, mislabelled(early), held_out, NAME):
        raise SystemExit("The gate let shuffled labels through")

    print("Week 3", flush=True)
    if not (model := retrain(fleet.url, examples, held_out, NAME)):
        raise SystemExit("Week 3 is worse than week 1")
    releases.change("promote", model, "--canary", "0.25", "--note", "week 3")
    fleet.restart_in_turn()
    if not releases.followed():
        raise SystemExit("The restart changed the name")
    for action in "promote", "rollback":
        time.sleep(5)
        releases.change(action)
    time.sleep(5)
    subprocess.run(["lt-admin", "versions", fleet.url, NAME], check=True, timeout=600)


def main(package, data):
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        fleet = Fleet(package, Path(folder), stack)
        customers, releases = Customers(fleet.url, read(data / "test.jsonl")), Releases(fleet)
        customers.start()
        three_weeks(fleet, customers, releases, read(data / "train.jsonl"), data / "test.jsonl")
        customers.leave.set()
        customers.join(600)
    named = [answer[1:] for answer in customers.answers if answer[0] == NAME]
    stale = sum(not releases.was_live(fingerprint, began, ended) for began, ended, fingerprint in named)
    counts = Counter(releases.numbers.get(fingerprint) for *_, fingerprint in named)
    print(f"{len(customers.answers)} answers, {len(customers.failures)} failures", *customers.failures[:5], sep="\n")
    print(f"{NAME} answered from versions {dict(counts)}; {stale} came from one that was not live")
    raise SystemExit(bool(stale or customers.failures))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("package")
    parser.add_argument("data", type=Path)
    main(**vars(parser.parse_args()))
