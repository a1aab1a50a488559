"""The smallest model.py: `lt-compile examples/model.py -o smol.pt2`."""

import ltserve


def build() -> ltserve.LanguageModel:
    return ltserve.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
