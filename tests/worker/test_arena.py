"""In a process of its own, since the arena becomes torch's allocator for good."""

import subprocess
import sys

from ltserve.kernels import build

SCRIPT = """
import random, sys, torch
from ltserve.kernels import library
from ltserve.profiling.ledger import MemoryTracker
from ltserve.worker.arena import Arena

library.load(sys.argv[1], 1)
MIB, rng, held, refusals = 1 << 20, random.Random(0), {}, 0
arena = Arena(256 * MIB, 20 * MIB, MemoryTracker())
for mark in range(3000):
    try:
        held[mark] = torch.full((rng.choice([1, 5000, rng.randrange(1, MIB)]),), mark, dtype=torch.int32)
    except torch.OutOfMemoryError as error:
        assert arena.is_out_of_memory(error)
        refusals += 1
    if mark % 100 == 0:
        arena.trim()
    while held and rng.random() < 0.48:
        mark = rng.choice(list(held))
        assert (held.pop(mark).numpy() == mark).all()
    sizes, large = arena.held(), sum(t.nbytes for t in held.values() if t.nbytes >= 16 << 10)
    assert large <= sizes["activations"] <= large + 128 * len(held)
    assert sizes["activations"] + sizes["slack"] <= 34 * MIB
assert refusals and not arena.is_out_of_memory(RuntimeError())
held.clear()
arena.grant(244 * MIB)
assert arena.held() == {"activations": 0, "slack": 0}
assert torch.empty(255 * MIB, dtype=torch.uint8).data_ptr() % 64 == 0  # so every gap was joined again
"""


def test_tensors_never_overlap_are_counted_and_keep_to_the_limit():
    done = subprocess.run([sys.executable, "-c", SCRIPT, build.library()], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
