"""Turns one line of a training file into labelled token sequences. A prompt gets the same tokens as in serving."""

import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from ltserve.images import files
from ltserve.spec.errors import LtserveError
from ltserve.spec.images import ImageFile, PromptImage
from ltserve.text.answers import AnswerWriter
from ltserve.text.images import ImagePlacer
from ltserve.text.messages import Message, images_in
from ltserve.text.template import ChatTemplate
from ltserve.text.tokenizer import MAX_TEXT_TOKENS, Tokenizer

_PIECE_CHARACTERS = 1 << 16  # of a long document, tokenized at a time
_WORD_END = re.compile(r"(?<=\w) (?=\w)")
MAX_MESSAGES = 512  # in a chat, since the cost of rendering it is quadratic in their number


class StrictMessage(Message, frozen=True, forbid_unknown_fields=True):
    """A message in a file, where an unknown field is likely a misspelling that would change what is trained."""


class Turn(StrictMessage, frozen=True, forbid_unknown_fields=True):
    weight: Literal[0, 1] | None = None


class Chat(Struct, frozen=True):
    messages: Annotated[list[Turn], Meta(min_length=1, max_length=MAX_MESSAGES)]
    tools: list[dict[str, Any]] | None = None
    parallel_tool_calls: bool | None = None  # it only limits sampling, and does not affect the prompt
    chat_template_kwargs: dict[str, Any] = {}


class Pair(Struct, frozen=True):
    prompt: str
    completion: str


class RawPrompt(Struct, frozen=True):
    prompt: str


Answer = Annotated[list[StrictMessage], Meta(min_length=1, max_length=1)]


class Preference(Struct, frozen=True):
    input: Chat
    preferred_output: Answer
    non_preferred_output: Answer


class RawPreference(Struct, frozen=True):
    prompt: str
    chosen: str
    rejected: str


class Document(Struct, frozen=True):
    text: str


Answered = Chat | Pair | Preference | RawPreference
Line = Answered | Document


@dataclass(frozen=True, slots=True)
class LabelledSequence:
    """Tokens and the positions that are trained on. The last token is labelled, unless none is."""

    tokens: "array[int]"
    label_positions: "array[int]"  # indices into `tokens`
    advantage: float = 0  # for a GRPO sample
    sampled: Sequence[float] = ()  # a GRPO sample's log-probabilities when it was generated
    images: Sequence[PromptImage] = ()

    @property
    def answers(self) -> list[range]:
        """The positions of each answer, which is a run of labels that ends with its end marker."""
        runs = (list(run) for _, run in groupby(enumerate(self.label_positions), lambda pair: pair[1] - pair[0]))
        return [range(run[0][1], run[-1][1] + 1) for run in runs]

    def truncate(self, length: int) -> "LabelledSequence":
        if len(self.tokens) <= length:
            return self
        positions = array("i", (position for position in self.label_positions if position < length))
        end = positions[-1] + 1 if positions else 0
        images = tuple(image for image in self.images if image.spans[0].start < end)
        return LabelledSequence(self.tokens[:end], positions, images=images)


class Labeller:
    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate | None,
        eos_ids: frozenset[int],
        context: int,
        placer: Callable[[], ImagePlacer | None] = lambda: None,
    ) -> None:
        self._placer = placer
        self._tokenizer, self.template, self._eos_ids = tokenizer, template, eos_ids
        self._encode = partial(tokenizer.encode, limit=max(MAX_TEXT_TOKENS, context))
        named = tokenizer.token_id(tokenizer.named_tokens.get("eos_token", ""))
        self._eos = named if named in eos_ids else min(eos_ids, default=None)

    def reads_images(self) -> bool:
        return self._placer() is not None

    def label(self, line: Answered) -> list[LabelledSequence]:
        match line:
            case Pair():
                return [self._continuation(line.prompt, line.completion, raw=True)]
            case RawPreference():
                return [self._continuation(line.prompt, text, raw=True) for text in (line.chosen, line.rejected)]
            case Chat():
                return self._chat(line)
            case Preference():
                answers = [*line.preferred_output, *line.non_preferred_output]
                if any(answer.role != "assistant" for answer in answers):
                    raise LtserveError("each output must be one assistant message")
                images = self._images(history := line.input.messages)
                return [self._answer(line.input, history, images, answer) for answer in answers]

    def has_empty_answer(self, line: Answered) -> bool:
        """Whether the line would teach the model to say nothing. A rejected answer may be empty."""
        if isinstance(line, Pair | RawPreference):  # its completion may spell its own end marker
            text = line.completion if isinstance(line, Pair) else line.chosen
            ends = (self._tokenizer.piece(token) for token in self._eos_ids)
            return text.strip() == "" or not all(text.replace(end, "").strip() for end in ends)
        answers: Sequence[Message] = (
            line.preferred_output
            if isinstance(line, Preference)
            else [turn for turn in line.messages if turn.role == "assistant" and turn.weight != 0]
        )
        return any(not (answer.tool_calls or answer.for_template()["content"].strip()) for answer in answers)

    def encode_prompt(self, line: Chat | RawPrompt) -> LabelledSequence:
        """Tokenizes the prompt alone. A chat's final answer is left out: it is there for the reward to compare with."""
        ids, placed = list[int](), list[PromptImage]()
        if isinstance(line, RawPrompt):
            ids = self._encode(line.prompt, add_special_tokens=True)
        elif history := line.messages[: -1 if line.messages[-1].role == "assistant" else None]:
            prompt, images = self._writer(line).prompt(history), self._images(history)
            tokenize = partial(self._encode, add_special_tokens=False)
            ids, placed = self._image_placer().encode(prompt, images, tokenize) if images else (tokenize(prompt), [])
        if not ids:
            raise LtserveError("the prompt is empty; it needs at least one token")
        return LabelledSequence(array("i", ids), array("i"), images=tuple(placed))

    def chunks(self, document: Document, length: int) -> Iterator[LabelledSequence]:
        """Cuts a document into sequences. Each starts with the last token of the one before, so none goes untrained."""
        ids = array("i")
        for piece in self._document_ids(document.text) if document.text.strip() else ():
            ids.extend(piece)
            while len(ids) > length:
                yield LabelledSequence(ids[:length], array("i", range(1, length)))
                ids = ids[length - 1 :]
        if len(ids) > 1:
            yield LabelledSequence(ids, array("i", range(1, len(ids))))

    def _document_ids(self, text: str) -> Iterator[list[int]]:
        """Tokenizes a document in pieces, and adds the start and end markers unless the text spells them."""
        bare = partial(self._encode, add_special_tokens=False)
        marked, plain = self._encode("a", add_special_tokens=True), bare("a")
        opening, start = marked[: marked.index(plain[0])] if plain and plain[0] in marked else [], 0
        while start < len(text):
            found = _WORD_END.search(text, end := start + _PIECE_CHARACTERS, end + _PIECE_CHARACTERS)
            end = found.start() if found else end if end + _PIECE_CHARACTERS < len(text) else len(text)
            # Some tokenizers add a space to a text's start, so a piece is tokenized after the text before it.
            before = text[max(0, start - 32) : start]
            known, ids = bare(before), bare(before + text[start:end])
            ids = ids[len(known) :] if ids[: len(known)] == known else bare(text[start:end])
            yield ids if start or ids[: len(opening)] == opening else opening + ids
            start = end
        last = bare(text[-64:].rstrip())[-1:]
        if self._eos is not None and self._eos_ids.isdisjoint(last):
            yield [self._eos]

    def _chat(self, chat: Chat) -> list[LabelledSequence]:
        """Labels each answer after its own prompt. They form one sequence unless the template rewrites history."""
        if misplaced := [turn.role for turn in chat.messages if turn.weight is not None and turn.role != "assistant"]:
            raise LtserveError(f"`weight` belongs on assistant messages, not on a {misplaced[0]} message")
        if all(turn.role != "assistant" for turn in chat.messages):
            raise LtserveError("it has no assistant message, so there is nothing to learn")
        sequences: list[LabelledSequence] = []
        trained = [i for i, turn in enumerate(chat.messages) if turn.role == "assistant" and turn.weight != 0]
        images = self._images(chat.messages[: max(trained, default=0)])
        for i in trained:
            seen = sum(len(turn.image_urls) for turn in chat.messages[:i]) if images else 0
            latest = self._answer(chat, chat.messages[:i], images[:seen], chat.messages[i])
            if sequences and latest.tokens[: len(sequences[-1].tokens)] == sequences[-1].tokens:
                latest = replace(latest, label_positions=sequences.pop().label_positions + latest.label_positions)
            sequences.append(latest)
        return sequences

    def _answer(
        self, chat: Chat, history: Sequence[Message], images: list[ImageFile], answer: Message
    ) -> LabelledSequence:
        if answer.content is None and not answer.tool_calls:
            raise LtserveError("an assistant message needs `content` or `tool_calls`")
        writer = self._writer(chat)
        prompt = writer.prompt(history)
        text = writer.write(history, prompt, answer)
        if not images:
            return self._continuation(prompt, text, raw=False)
        short = self._continuation(self._image_placer().expand(prompt, images), text, raw=False)
        ids, placed = self._image_placer().place(short.tokens.tolist(), images)
        labels = array("i", (position + len(ids) - len(short.tokens) for position in short.label_positions))
        return LabelledSequence(array("i", ids), labels, images=tuple(placed))

    def _images(self, history: Sequence[Message]) -> list[ImageFile]:
        if urls := images_in(history):
            self._image_placer()
        return files.checked([(files.from_data_url(image.url), image.detail == "low") for image in urls])

    def _image_placer(self) -> ImagePlacer:
        if not (placer := self._placer()):
            raise LtserveError("it has an image, and this model reads none")
        return placer

    def _writer(self, chat: Chat) -> AnswerWriter:
        if self.template is None:
            raise LtserveError("this model has no chat template; give --chat-template, or use prompt/completion pairs")
        return AnswerWriter(self.template, self._tokenizer, self._eos_ids, chat.tools, chat.chat_template_kwargs)

    def _continuation(self, prompt: str, text: str, *, raw: bool) -> LabelledSequence:
        """Labels `text` up to its end marker, which is added if missing. A `raw` prompt has had no chat template."""
        if not (ids := self._encode(prompt, add_special_tokens=raw)):
            raise LtserveError("the prompt is empty; it needs at least one token")
        bare = self._encode(prompt, add_special_tokens=False) if raw else ids
        joint = self._encode(prompt + text, add_special_tokens=False)
        answer = joint[len(bare) :]
        if joint[: len(bare)] != bare:  # a token spans the end of the prompt, which cannot happen when serving
            answer = self._encode(text, add_special_tokens=False)
            if self._bytes(bare + answer) != self._bytes(joint):
                raise LtserveError("the prompt ends in the middle of a token; move its last characters to the answer")
        if ends := [i for i, token in enumerate(answer) if token in self._eos_ids]:
            if raw and ends[0] < len(answer) - 1:
                raise LtserveError("the completion goes on after an end-of-sequence token")
            answer = answer[: ends[0] + 1]
        elif self._eos is not None:
            answer.append(self._eos)
        return LabelledSequence(array("i", ids + answer), array("i", range(len(ids), len(ids) + len(answer))))

    def _bytes(self, ids: list[int]) -> bytes:
        return b"".join(map(self._tokenizer.token_bytes, ids))
