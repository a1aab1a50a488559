"""One name's versions and which of them are served, as stored in its file. Every change returns a new value."""

import time
from typing import Any, Literal, Self

from msgspec import Struct, field
from msgspec.structs import replace

from ltserve.spec.errors import InvalidRequest

FORMAT = 1
MAX_VERSIONS, KEPT_CHANGES = 10_000, 1000

Action = Literal["promote", "canary", "rollback", "forget"]


class Attribution(Struct, frozen=True):
    """Who made a change and why, as the caller stated it, since API keys identify no person."""

    author: str
    note: str


class Origin(Struct, frozen=True):
    """Where a version came from. All fields but `source` are known only for adapters that ltserve trained."""

    source: str | None  # a fine-tuned model or a path; None for the adapter that the name had before its history
    job: str | None = None
    training_file: str | None = None
    data_sha256: str | None = None
    validation_sha256: str | None = None
    steps: int | None = None
    settings: dict[str, Any] | None = None


class Version(Struct, frozen=True):
    digest: str  # empty for the base model
    base_digest: str
    rank: int
    origin: Origin
    attribution: Attribution = field(name="signature")  # the key in stored histories
    created_at: int
    number: int = 0
    forgotten: bool = False  # its weights have been deleted


class Change(Struct, frozen=True):
    created_at: int
    action: Action
    version: int
    share: float | None
    attribution: Attribution = field(name="signature")  # the key in stored histories


class History(Struct, frozen=True):
    """A deleted name keeps an empty history, so that a replica can tell a deletion from a missing folder."""

    name: str
    format: int = FORMAT
    versions: list[Version] = []
    trail: list[int] = []  # the rollback stack of version numbers, with the live one last
    canary: int | None = None
    share: float = 0
    changes: list[Change] = []
    written_at: int = 0  # never earlier than the write before it, whatever the replicas' clocks say
    deleted_at: int = 0  # when the name was last deleted, even if it has been used again

    @property
    def changed_at(self) -> int:
        return max(self.written_at, self.deleted_at, *(change.created_at for change in self.changes[-1:]))

    @property
    def decided_at(self) -> int:
        """The time of the last change to which versions are served."""
        return max([self.deleted_at, *(change.created_at for change in self.changes if change.action != "forget")])

    @property
    def live(self) -> int | None:
        return self.trail[-1] if self.trail else None

    @property
    def digests(self) -> set[str]:
        return {version.digest for version in self.versions if version.digest and not version.forgotten}

    def version(self, number: int) -> Version:
        if not 0 < number <= len(self.versions):
            raise InvalidRequest(
                f"{self.name!r} has no version {number}; it has 1 to {len(self.versions)}", param="version"
            )
        if (version := self.versions[number - 1]).forgotten:
            raise InvalidRequest(f"Version {number} of {self.name!r} has been forgotten", param="version")
        return version

    def promoted(self, version: Version, share: float | None, attribution: Attribution) -> Self:
        """Makes `version` live, or the canary if `share` is given. Known weights keep their version number."""
        known = (each.number for each in self.versions if each.digest == version.digest and not each.forgotten)
        if (number := next(known, len(self.versions) + 1)) > MAX_VERSIONS:
            raise InvalidRequest(f"{self.name!r} has reached the limit of {MAX_VERSIONS} versions; use another name")
        if number > len(self.versions):
            versions = [*self.versions, replace(version, number=number)]
        else:  # it may since have been allowed on another base model
            versions = self._versions_with(number, base_digest=version.base_digest)
        updated = replace(self, versions=versions)
        if share is None:
            trail = [*(each for each in self.trail if each != number), number]
            return updated._changed("promote", number, attribution, trail=trail, canary=None, share=0)
        if self.live in (None, number):
            message = f"A canary needs another version of {self.name!r} to be live; that may be the base model"
            raise InvalidRequest(message, param="canary")
        return updated._changed("canary", number, attribution, canary=number, share=share)

    def rolled_back(self, number: int | None, attribution: Attribution) -> Self:
        """Without a `number`, this ends the canary, or else returns to the version that was live before."""
        if number is None:
            if self.canary is None and len(self.trail) < 2:
                raise InvalidRequest(f"{self.name!r} has no earlier version to return to")
            number = self.trail[-1 if self.canary else -2]
        self.version(number)
        earlier = self.trail[: self.trail.index(number)] if number in self.trail else self.trail
        return self._changed("rollback", number, attribution, trail=[*earlier, number], canary=None, share=0)

    def without(self, number: int, attribution: Attribution) -> Self:
        if self.version(number).number in (self.live, self.canary):
            raise InvalidRequest(f"Version {number} of {self.name!r} is being served", param="version")
        versions, trail = self._versions_with(number, forgotten=True), [each for each in self.trail if each != number]
        return self._changed("forget", number, attribution, versions=versions, trail=trail)

    def merged(self, other: "History") -> Self:
        """Keeps the versions of both histories. The later promotion or rollback decides which are served."""
        if not other.trail or other.decided_at < self.deleted_at + (not self.trail):
            return self
        decides, versions, numbers = other.decided_at > self.decided_at or not self.trail, list(self.versions), {}
        for version in other.versions:
            same = [each for each in versions if each.digest == version.digest]
            if kept := next((each for each in same if not each.forgotten), None):
                numbers[version.number] = kept.number
            elif not same or (decides and not version.forgotten):
                numbers[version.number] = len(versions) + 1
                versions.append(replace(version, number=len(versions) + 1))
        theirs = (replace(each, version=numbers[each.version]) for each in other.changes if each.version in numbers)
        changes = [*self.changes, *(change for change in theirs if change not in self.changes)]
        changes = sorted(changes, key=lambda each: each.created_at)[-KEPT_CHANGES:]
        trail, canary, share = self.trail, self.canary, self.share
        if decides:
            latest = [numbers[each] for each in other.trail]
            trail = [each for each in trail if each not in latest] + latest
            canary, share = numbers.get(other.canary or 0), other.share
        # A version whose last change was to forget it stays forgotten, unless it is served.
        actions = {change.version: change.action for change in changes}
        gone = {number for number, action in actions.items() if action == "forget"} - {trail[-1], canary}
        versions = [replace(each, forgotten=True) if each.number in gone else each for each in versions]
        trail = [each for each in trail if each not in gone]
        return replace(self, versions=versions, changes=changes, trail=trail, canary=canary, share=share)

    def deleted(self) -> "History":
        return History(self.name, deleted_at=max(int(time.time()), self.changed_at))

    def _versions_with(self, number: int, **fields: Any) -> list[Version]:
        return [replace(each, **fields) if each.number == number else each for each in self.versions]

    def _changed(self, action: Action, number: int, attribution: Attribution, **fields: Any) -> Self:
        if (after := replace(self, **fields)) == self:
            return self
        change = Change(int(time.time()), action, number, after.share if action == "canary" else None, attribution)
        return replace(after, changes=[*self.changes, change][-KEPT_CHANGES:])
