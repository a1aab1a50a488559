"""Between text and tokens: the tokenizer, the chat template, and a checkpoint's generation defaults."""

from collections.abc import Mapping

from ltserve.text.defaults import GenerationDefaults
from ltserve.text.template import ChatTemplate
from ltserve.text.tokenizer import Tokenizer


def check(files: Mapping[str, bytes], vocab_size: int) -> None:
    """Raise `LtserveError` if a checkpoint with these text files could not be served faithfully."""
    tokenizer = Tokenizer(files)
    tokenizer.check_fits(vocab_size)
    ChatTemplate.load(files, tokenizer)
    GenerationDefaults.load(files, tokenizer, vocab_size)
