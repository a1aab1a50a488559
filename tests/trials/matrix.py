"""Packages among which each two of architecture, weight format, KV type and layout meet."""

from typing import NamedTuple, get_args

from ltserve.spec.options import KvDtype, Quant
from tests.adapters import everything
from tests.checkpoints import VARIETIES

QUANTS, KV_DTYPES = get_args(Quant), get_args(KvDtype)
LAYOUTS = {"one": (), "tp2": ("--tp", 2), "pp2": ("--pp", 2), "ep2": ("--tp", 2, "--ep")}


class Case(NamedTuple):
    architecture: str
    quant: str
    kv_dtype: str
    layout: str


def layouts_of(architecture):
    return [layout for layout in LAYOUTS if layout != "ep2" or everything(architecture)]


CASES = [
    Case(
        architecture, quant, KV_DTYPES[(a // 2 + q) % 2], (layouts := layouts_of(architecture))[(a + q) % len(layouts)]
    )
    for q, quant in enumerate(QUANTS)
    for a, architecture in enumerate(VARIETIES)
]
