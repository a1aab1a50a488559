"""Turns training data into labelled examples, and describes and splits them."""

import hashlib
import threading
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import numpy as np

from ltserve.data import images
from ltserve.data.reader import DataLine, FileSummary, scan
from ltserve.data.spool import Selection, Spool
from ltserve.spec.errors import LtserveError, format_names
from ltserve.spec.images import PromptImage
from ltserve.spec.training import Columns, DataSource, Method
from ltserve.text.examples import Chat, Document, LabelledSequence, Labeller, Preference, RawPreference, RawPrompt

CHUNK_TOKENS = 2048  # of plain text, unless `max_length` is given

Example = list[LabelledSequence]
"""The sequences of one record: those of a chat, or a preference's two, with the preferred one first."""

_DROP_REASONS = {
    "supervised": "no token left to train on",
    "dpo": "no difference left between the answers",
    "grpo": "no room for an answer within max_length",
}
_STATISTICS = np.dtype([(name, "u8") for name in ("tokens", "longest", "labels", "key", "prompt_key")])


@dataclass(frozen=True)
class DataRules:
    """How to read training data, and the limits that its examples must meet."""

    max_length: int
    truncate: bool = False  # longer examples are cut to `max_length` instead of refused
    allow_empty_answers: bool = False
    allow_unfinished_answers: bool = False  # truncation may remove the end marker from most answers
    chunk_length: int = CHUNK_TOKENS
    columns: Columns | None = None


@dataclass(frozen=True)
class Dataset:
    method: Method
    max_length: int
    examples: Sequence[Example]
    lines: Sequence[dict[str, Any]]  # GRPO passes each example's record to the reward
    statistics: np.ndarray  # a row of `_STATISTICS` for each example
    file: FileSummary
    truncated_lines: list[int] = field(default_factory=list)
    truncated_tokens: int = 0
    dropped_lines: list[int] = field(default_factory=list)

    def summary(self) -> str:
        count, tokens, labels = len(self.examples), self.statistics["tokens"].sum(), self.statistics["labels"].sum()
        if self.method == "grpo":
            return f"{count} prompts, {tokens} tokens"
        return f"{count} examples, {tokens} tokens, {labels} of them trained on, {self.truncated_tokens} cut"

    def lengths(self) -> str:
        least, median, high, most = np.percentile(self.statistics["longest"], [0, 50, 95, 100], method="nearest")
        return f"{least} tokens at least, {median} at the median, {high} at the 95th percentile and {most} at most"

    def duplicates(self) -> tuple[int, int]:
        """How many examples repeat an earlier one, and how many others repeat only its prompt."""
        distinct, prompts = (len(np.unique(self.statistics[name])) for name in ("key", "prompt_key"))
        return len(self.examples) - distinct, distinct - prompts

    def overlap(self, other: "Dataset") -> int:
        """How many of these examples have a prompt that is in `other`."""
        return int(np.isin(self.statistics["prompt_key"], other.statistics["prompt_key"]).sum())

    def warnings(self) -> Iterator[str]:
        if self.truncated_lines:
            lines = _listed(self.truncated_lines, self.file.unit)
            yield f"{lines} cut to max_length, {self.max_length}, losing {self.truncated_tokens} tokens"
        if self.dropped_lines:
            yield f"{_listed(self.dropped_lines, self.file.unit)} dropped, with {_DROP_REASONS[self.method]}"
        # GRPO's other keys are for the reward function.
        of_prompt = "system", "tools", *images.COLUMNS
        keys = (key for key in self.file.ignored_keys if self.method != "grpo" or key.lower() in of_prompt)
        if ignored := [*map(ascii, keys)]:
            yield f"these keys were ignored: {format_names(ignored)}"

    def split(self, fraction: float) -> tuple["Dataset", "Dataset"]:
        """Holds out the prompts with the lowest hashes, so that next week's file keeps nearly the same ones."""
        keys = self.statistics["prompt_key"]
        prompts, counts = np.unique(keys, return_counts=True)
        if len(prompts) < 2:
            raise LtserveError("a validation split needs at least two different prompts")
        held_out = keys <= prompts[np.abs(counts.cumsum()[:-1] - fraction * len(keys)).argmin()]
        return self._select(~held_out), replace(self._select(held_out), truncated_tokens=0)

    def _select(self, chosen: np.ndarray) -> "Dataset":
        indices = array("q", np.flatnonzero(chosen).astype(np.int64).tobytes())
        examples, lines = Selection(self.examples, indices), Selection(self.lines, indices) if self.lines else []
        return replace(self, examples=examples, lines=lines, statistics=self.statistics[chosen])


def read(
    source: DataSource, title: str, labeller: Labeller, method: Method | None, rules: DataRules, stop: threading.Event
) -> Dataset:
    """Tokenizes and labels training data. `title` is what error messages call it."""
    builder = _DatasetBuilder(labeller, method, rules, stop)
    data = builder.finish(scan(source, title, builder.take, method, rules.columns, stop, labeller.reads_images))
    if not data.examples:
        raise LtserveError("; ".join([f"{title} has no token to train on", *data.warnings()]))
    if 2 * builder.unfinished_answers > builder.answers and not rules.allow_unfinished_answers:
        raise LtserveError(
            f"max_length, {rules.max_length}, cuts the end marker from {builder.unfinished_answers} of the "
            f"{builder.answers} answers in {title}, so the model would not learn to stop: "
            f"{_listed(data.truncated_lines, data.file.unit)} cut; raise max_length, or leave it out"
        )
    return data


class _DatasetBuilder:
    def __init__(self, labeller: Labeller, method: Method | None, rules: DataRules, stop: threading.Event) -> None:
        self._labeller, self._rules, self._stop = labeller, rules, stop
        self._method = method  # as requested, or else inferred from the first example
        self._examples = Spool(_encode, _decode)
        self._lines = Spool[dict[str, Any]](msgspec.json.Encoder(enc_hook=str).encode, msgspec.json.decode)
        self._statistics = array("Q")
        self._truncated_lines, self._dropped_lines, self._truncated_tokens = list[int](), list[int](), 0
        self.answers = self.unfinished_answers = 0  # the latter have lost their end marker

    def take(self, line: DataLine) -> None:
        parsed, rules = line.parsed, self._rules
        if self._method == "grpo" or isinstance(parsed, RawPrompt):
            assert isinstance(parsed, Chat | RawPrompt)
            self._take_prompt(line, self._labeller.encode_prompt(parsed))
            return
        needed: Method = "dpo" if isinstance(parsed, Preference | RawPreference) else "supervised"
        self._method = self._method or needed
        if needed != self._method:
            raise LtserveError(f"it is an example for the method {needed}, but this job uses {self._method}")
        if isinstance(parsed, Document):
            for chunk in self._labeller.chunks(parsed, min(rules.chunk_length, rules.max_length)):
                if self._stop.is_set():
                    raise LtserveError("it was stopped")
                self._add([chunk], chunk.tokens)
            return
        sequences = self._labeller.label(parsed)
        if not rules.allow_empty_answers and self._labeller.has_empty_answer(parsed):
            raise LtserveError(
                "an answer is empty, which would teach the model to say nothing; "
                "remove it, or set allow_empty_answers (--allow-empty-answers) if that is intended"
            )
        self._check_length(max((len(sequence.tokens) for sequence in sequences), default=0))
        self._take_answers(line.number, sequences)

    def finish(self, file: FileSummary) -> Dataset:
        contents = self._examples, self._lines, np.frombuffer(self._statistics, _STATISTICS), file
        losses = self._truncated_lines, self._truncated_tokens, self._dropped_lines
        return Dataset(self._method or "supervised", self._rules.max_length, *contents, *losses)

    def _check_length(self, tokens: int) -> None:
        if tokens > self._rules.max_length and not self._rules.truncate:
            raise LtserveError(
                f"it needs {tokens} tokens, and the model's context is {self._rules.max_length}; "
                "shorten it, or set max_length to have such examples cut"
            )

    def _take_prompt(self, line: DataLine, prompt: LabelledSequence) -> None:
        self._check_length(len(prompt.tokens) + 1)
        if len(prompt.tokens) < self._rules.max_length:
            self._add([prompt], prompt.tokens)
            self._lines.append(line.fields)
        else:
            self._dropped_lines.append(line.number)

    def _take_answers(self, number: int, sequences: list[LabelledSequence]) -> None:
        max_length = self._rules.max_length
        # A chat's later answers teach nothing wrong if they are cut away whole.
        answers = [answer for sequence in sequences for answer in sequence.answers]
        begun = [answer for answer in answers if answer.start < max_length] or answers[:1]
        self.answers += len(begun)
        self.unfinished_answers += sum(answer.stop > max_length for answer in begun)
        kept = [sequence.truncate(max_length) for sequence in sequences]
        if lost := sum(len(whole.tokens) - len(part.tokens) for whole, part in zip(sequences, kept, strict=True)):
            self._truncated_lines.append(number)
            self._truncated_tokens += lost
        kept = [sequence for sequence in kept if sequence.label_positions]
        if kept and (self._method != "dpo" or kept[0] != kept[-1]):
            # Many chats open alike, so it is the prompt of the last answer that tells them apart.
            self._add(kept, kept[-1].tokens[: kept[-1].answers[-1].start])
        else:
            self._dropped_lines.append(number)

    def _add(self, example: Example, prompt: "array[int]") -> None:
        self._examples.append(example)
        lengths = [len(sequence.tokens) for sequence in example]
        labels = sum(len(sequence.label_positions) for sequence in example)
        digests = [image.file.digest for image in example[-1].images]
        keys = _key(*(sequence.tokens for sequence in example), *digests), _key(prompt, *digests)
        self._statistics.extend((sum(lengths), max(lengths), labels, *keys))


def _key(*tokens: "array[int] | bytes") -> int:
    return int.from_bytes(hashlib.blake2b(b"".join(tokens), digest_size=8).digest())


def _encode(example: Example) -> bytes:
    return msgspec.msgpack.encode(
        [(each.tokens.tobytes(), each.label_positions.tobytes(), each.images) for each in example]
    )


def _decode(data: bytes) -> Example:
    stored = msgspec.msgpack.decode(data, type=list[tuple[bytes, bytes, tuple[PromptImage, ...]]])
    return [LabelledSequence(array("i", ids), array("i", labels), images=images) for ids, labels, images in stored]


def _listed(numbers: list[int], unit: str) -> str:
    listed = ", ".join(map(str, numbers[:10])) + (", ..." if len(numbers) > 10 else "")
    return f"1 {unit} ({listed}) was" if len(numbers) == 1 else f"{len(numbers)} {unit}s ({listed}) were"
