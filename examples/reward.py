"""A checkable task for GRPO: add two numbers. Run as a program, it writes train.jsonl and test.jsonl."""

import itertools
import json
import random
import re
from pathlib import Path


def reward(line, reply):
    """`line` is the data's, whole, and `reply` an assistant's message."""
    return re.findall(r"\d+", reply["content"])[-1:] == [line["answer"]]


if __name__ == "__main__":
    chance, lines = random.Random(0), []
    for pair in chance.sample(list(itertools.combinations(range(50), 2)), 600):  # so no pair is in both files
        question = "What is {} + {}?".format(*chance.sample(pair, 2))
        lines.append(json.dumps({"messages": [{"role": "user", "content": question}], "answer": str(sum(pair))}) + "\n")
    for name, some in ("train.jsonl", lines[:400]), ("test.jsonl", lines[400:]):
        with Path(name).open("x") as file:
            file.writelines(some)
