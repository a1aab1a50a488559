"""A model's text side as one object, the same for serving and for training."""

from collections.abc import Mapping
from datetime import datetime
from pathlib import Path

from msgspec import Struct

from ltserve.spec.errors import LtserveError
from ltserve.text.defaults import GenerationDefaults
from ltserve.text.examples import Labeller
from ltserve.text.template import ChatTemplate
from ltserve.text.tokenizer import Tokenizer


class TemplateChoice(Struct, frozen=True):
    source: str | None = None  # in place of the model's own
    date: datetime | None = None  # what it sees as today

    @classmethod
    def read(cls, path: Path | None, date: str | None) -> "TemplateChoice":
        try:
            source = None if path is None else path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise LtserveError(f"--chat-template {path} cannot be read: {error}") from None
        try:
            return cls(source, None if date is None else datetime.fromisoformat(date))
        except ValueError:
            raise LtserveError(f"--template-date {date!r} is not an ISO 8601 date; write it like 2025-01-31") from None


class TextModel:
    def __init__(self, files: Mapping[str, bytes], vocab_size: int, choice: TemplateChoice) -> None:
        self._files, self._choice = files, choice
        self.tokenizer = Tokenizer(files)
        self.template = self._template(choice.date)
        self.defaults = GenerationDefaults.load(files, self.tokenizer, vocab_size)

    def labeller(self, today: datetime) -> Labeller:
        """A job has one date from start to end, or resuming it tomorrow would change its prompts."""
        return Labeller(self.tokenizer, self._template(self._choice.date or today), self.defaults.eos_ids)

    def _template(self, now: datetime | None) -> ChatTemplate | None:
        if self._choice.source is None:
            return ChatTemplate.load(self._files, self.tokenizer, now=now)
        return ChatTemplate(self._choice.source, self.tokenizer, now=now)
