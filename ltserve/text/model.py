"""A model's tokenizer, chat templates and generation defaults, shared by serving and training."""

from collections.abc import Mapping
from datetime import datetime
from functools import cached_property, lru_cache, partial
from pathlib import Path

from msgspec import Struct

from ltserve.images.processors import processor_for
from ltserve.package.sources import TEMPLATE, TOOL_TEMPLATE
from ltserve.package.templates import find_templates
from ltserve.spec.errors import LtserveError
from ltserve.text.defaults import GenerationDefaults
from ltserve.text.examples import Labeller
from ltserve.text.images import ImagePlacer
from ltserve.text.template import ChatTemplate
from ltserve.text.tokenizer import Tokenizer

_KEPT_TEMPLATES = 64


class TemplateChoice(Struct, frozen=True):
    source: str | None = None  # replaces the model's own template
    date: datetime | None = None  # what the template sees as today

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
        self._files = files
        self._date = choice.date
        self._base_templates = find_templates(files) if choice.source is None else {TEMPLATE: choice.source}
        self.tokenizer = Tokenizer(files)
        self.defaults = GenerationDefaults.load(files, self.tokenizer, vocab_size)
        self._compile = lru_cache(_KEPT_TEMPLATES)(partial(ChatTemplate, tokenizer=self.tokenizer))
        self.template()  # so that an error in it is reported at startup

    @cached_property
    def images(self) -> ImagePlacer | None:
        """It is read on first use, so that a setting which only images need cannot keep text from being served."""
        processor = processor_for(self._files)
        return ImagePlacer(processor, self.tokenizer) if processor else None

    def template(self, own: Mapping[str, str] = {}, today: datetime | None = None) -> ChatTemplate | None:
        """An adapter's `own` template if it has one, or else the base model's."""
        if not (found := own or self._base_templates):
            return None
        return self._compile(found[TEMPLATE], now=self._date or today, for_tools=found.get(TOOL_TEMPLATE))

    def labeller(self, today: datetime, context: int, own: Mapping[str, str] = {}) -> Labeller:
        """`today` is fixed for a whole job, or resuming it tomorrow would change its prompts."""
        return Labeller(self.tokenizer, self.template(own, today), self.defaults.eos_ids, context, lambda: self.images)
