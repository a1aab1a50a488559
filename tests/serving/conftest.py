import pytest
from transformers import PreTrainedTokenizerFast

from tests.harness import SMOL


@pytest.fixture(scope="session")
def oracle():
    """The tokenizer of the tiny model and of SmolLM2, as transformers reads it from tokenizer.json."""
    return PreTrainedTokenizerFast.from_pretrained(SMOL)
