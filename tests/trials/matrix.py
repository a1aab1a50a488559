"""Packages among which each two settings meet: the model, the weights, the KV type, the layout and the drafter."""

import itertools
from typing import NamedTuple, get_args

from ltserve.spec.options import KvDtype, Quant
from tests.checkpoints import VARIETIES, has_experts
from tests.images.checkpoints import FAMILIES

ARCHITECTURES = list(VARIETIES | FAMILIES)
READY_MADE = ("awq", "gptq")  # the second with an activation order
WEIGHTS, KV_DTYPES = (*get_args(Quant), *READY_MADE), get_args(KvDtype)
LAYOUTS = {"one": (), "tp2": ("--tp", 2), "pp2": ("--pp", 2), "ep2": ("--tp", 2, "--ep")}
DRAFTERS = ("ngram", "llama", "mistral", "deepseek_v3", "qwen3_next")  # the rest are draft models

# A kind of state is known by a setting that only it has.
_STATES = {"linear_num_key_heads": "delta", "mamba_n_heads": "mamba", "mamba_num_heads": "mamba", "norm_eps": "conv"}
_STATES |= {"kv_lora_rank": "latent", "sliding_window": "window"}


class Case(NamedTuple):
    architecture: str
    weights: str
    kv_dtype: str
    layout: str
    drafter: str


def pairs(case):
    return set(itertools.combinations(enumerate(case), 2))


def trait_pairs(case):
    """As `pairs`, but models with the same traits stand for each other. Each must still appear once."""
    state = next((kind for name, kind in _STATES.items() if name in VARIETIES.get(case.architecture, ())), "full")
    traits = state, ("experts", has_experts(case.architecture)), ("images", case.architecture in FAMILIES)
    return {case.architecture, *itertools.combinations(enumerate((*traits, *case[1:])), 2)}


POSSIBLE = [
    case
    for case in map(Case._make, itertools.product(ARCHITECTURES, WEIGHTS, KV_DTYPES, LAYOUTS, DRAFTERS))
    if case.layout != "ep2" or has_experts(case.architecture)
]


def _cover(pairs_of, given=()):
    """Adds the case with the most pairs that have not yet met, until all have."""
    unmet, chosen = {case: pairs_of(case) for case in POSSIBLE}, []
    newly_met = set().union(*map(pairs_of, given))
    while unmet := {case: left for case, wanted in unmet.items() if (left := wanted - newly_met)}:
        chosen.append(best := max(unmet, key=lambda case: len(unmet[case])))
        newly_met = unmet[best]
    return chosen


BY_TRAIT = _cover(trait_pairs)
BY_ARCHITECTURE = _cover(pairs, BY_TRAIT)
