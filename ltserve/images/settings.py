"""Reads an image processor's settings from a checkpoint, as transformers saves them."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from ltserve.package.sources import PREPROCESSOR, PROCESSOR
from ltserve.spec.errors import LtserveError

S = TypeVar("S", bound=Struct)
Pixels = Annotated[int, Meta(gt=0, le=1 << 14)]
Area = Annotated[int, Meta(gt=0, lt=1 << 31)]
TokenId = Annotated[int, Meta(ge=0, lt=1 << 31)]
Channels = float | tuple[float, float, float]

CLIP = {"image_mean": (0.48145466, 0.4578275, 0.40821073), "image_std": (0.26862954, 0.26130258, 0.27577711)}


class ProcessorSettings(Struct, kw_only=True):
    """The settings that all families share. `resample` is one of Pillow's filters, by its number."""

    resample: Literal[0, 1, 2, 3, 4, 5] = 3
    do_resize: Literal[True] = True
    do_center_crop: Literal[False] = False
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: Channels = 0.5
    image_std: Channels = 0.5

    def normalization(self) -> tuple[list[float], list[float]]:
        """What each channel's bytes are multiplied by, and what is then added."""
        given = (self.image_mean, self.image_std) if self.do_normalize else (0.0, 1.0)
        means, deviations = (each if isinstance(each, tuple) else [each] * 3 for each in given)
        if 0 in deviations:
            raise LtserveError("the image processor's image_std must not be 0")
        factor = self.rescale_factor if self.do_rescale else 1
        return [factor / each for each in deviations], [
            -mean / each for mean, each in zip(means, deviations, strict=True)
        ]


def saved_settings(files: Mapping[str, bytes]) -> dict[str, Any] | None:
    """The image processor's settings over those of the processor that holds it. None if the checkpoint has none."""
    outer, older = (json_object(files, name) for name in (PROCESSOR, PREPROCESSOR))
    inner = outer.get("image_processor") or older
    return outer | inner if inner and isinstance(inner, dict) else None


def json_object(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(files.get(name, b"{}")))
    except (ValueError, TypeError, RecursionError) as error:
        raise LtserveError(f"{name} must hold a JSON object: {error}") from None


def convert(settings: Mapping[str, Any], kind: type[S], title: str) -> S:
    try:
        return msgspec.convert({key: value for key, value in settings.items() if value is not None}, kind)
    except msgspec.ValidationError as error:
        raise LtserveError(f"{title} has a setting that is not supported: {error}; add --text-only for text") from None
