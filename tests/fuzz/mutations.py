"""Seeded random mutations of valid inputs. `FUZZ_ROUNDS` multiplies each test's cases."""

import copy
import os
import random

ODD = [None, True, 0, -1, 1.5, 1e300, 2**31, 2**64, -(2**63), "", "x", "(", "\0", "\ud800", "<|im_end|>", "../x"]
ODD += [[], [[]], [None], [-1], ["x"], [2**40] * 3, {}, {"": {}}, {"x": None}]


def cases(count):
    """Yield an RNG for each case. Its seed is the case's number, which is printed if the test fails."""
    for seed in range(count * int(os.environ.get("FUZZ_ROUNDS", 1))):
        print(f"\rcase {seed}", end="")
        yield random.Random(seed)


def bytes_changed(rng, data, *, start=0, end=None):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at, size = rng.randrange(start, end or len(data) + 1), rng.choice([1, 1, 2, 4, 8])
        data[at : at + size] = rng.choice([rng.randbytes(size), bytes(size), b"\xff" * size, b"", rng.randbytes(9)])
        if len(data) <= start:
            break
    return bytes(data)


def value_changed(rng, value):
    """Copy a JSON value with one element replaced or removed. A level's width does not affect the depth chosen."""
    parent = root = copy.deepcopy(value)
    while True:
        key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if not (isinstance(parent[key], dict | list) and parent[key] and rng.random() < 0.85):
            break
        parent = parent[key]
    if rng.random() < 0.15:
        del parent[key]
    else:
        parent[key] = rng.choice(ODD)
    return root
