"""Checks and decodes image files."""

import binascii
import hashlib
import io
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from PIL import Image, ImageOps, UnidentifiedImageError

from ltserve.spec.errors import InvalidRequest
from ltserve.spec.images import MAX_PIXELS, ImageFile

FORMATS = "PNG", "JPEG", "WEBP", "GIF"
MAX_BYTES = 20 << 20  # in an image
MAX_SIDE = 65535  # as in JPEG. Resizing needs memory in proportion to a side, however thin the image
MAX_IMAGES, MAX_TOTAL_PIXELS = 64, 4 * MAX_PIXELS  # in a request or a training example

_decoding = threading.Lock()  # one at a time, since an image of a few kilobytes may decode to 200 MB


def from_data_url(url: str) -> bytes:
    header, _, encoded = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise _invalid("its data: URL must be in base64, as in 'data:image/png;base64,...'")
    try:
        return binascii.a2b_base64(encoded)
    except ValueError as error:
        raise _invalid(f"its base64 is not valid: {error}") from None


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def to_data_url(data: bytes) -> str:
    """The media type is only a hint: decoding goes by the contents."""
    kind = "png" if data[1:4] == b"PNG" else "gif" if data[:3] == b"GIF" else "webp" if data[:4] == b"RIFF" else "jpeg"
    return f"data:image/{kind};base64,{binascii.b2a_base64(data, newline=False).decode()}"


def read(path: Path) -> bytes:
    """Returns a file's bytes only if it is an image, so that a path in a dataset cannot send another file anywhere."""
    try:
        with path.open("rb") as file:
            _open(data := file.read(MAX_BYTES + 1))
    except (OSError, ValueError, InvalidRequest) as error:
        raise InvalidRequest(f"{path!s:.200}: {error!s:.300}") from None
    return data


def check_count(count: int) -> None:
    if count > MAX_IMAGES:
        raise InvalidRequest(f"There are {count} images; the limit is {MAX_IMAGES}", param="messages")


def check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise _invalid(f"it has over {MAX_BYTES} bytes, which is the limit")


def checked(images: Sequence[tuple[bytes, bool]]) -> list[ImageFile]:
    """Checks all sizes by the headers, and only then decodes the images. Each comes with whether its detail is low."""
    check_count(len(images))
    if (pixels := sum(image.width * image.height for image in (_open(data) for data, _ in images))) > MAX_TOTAL_PIXELS:
        raise InvalidRequest(f"The images have {pixels} pixels; the limit is {MAX_TOTAL_PIXELS}", param="messages")
    files = []
    for data, low_detail in images:
        with decoded(data) as image:
            digest = hashlib.sha256(data).digest() + bytes([low_detail])
            files.append(ImageFile(digest, data, image.height, image.width, low_detail))
    return files


@contextmanager
def decoded(data: bytes) -> Iterator[Image.Image]:
    """Yields the first frame, upright and in RGB. As in transformers, transparent pixels are laid over white."""
    with _decoding:
        image = _open(data)
        with _read_errors():
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode == "I;16":  # `convert` would clip it to 8 bits, and leave it almost white
                image = image.point(lambda value: value / 257).convert("L")
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            image = image if image.mode == "RGB" else image.convert("RGB")
        yield image


def _open(data: bytes) -> Image.Image:
    check_bytes(len(data))
    with _read_errors():
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
        limits = f"the limit is {MAX_PIXELS} in all, and {MAX_SIDE} on a side"
        raise _invalid(f"it has {image.width} by {image.height} pixels; {limits}")
    return image


@contextmanager
def _read_errors() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise _invalid("it is not a PNG, JPEG, WebP or GIF file") from None
    except Image.DecompressionBombError:
        raise _invalid(f"it has far over {MAX_PIXELS} pixels, which is the limit") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise _invalid(f"it is damaged: {error!s:.200}") from None


def _invalid(reason: str) -> InvalidRequest:
    return InvalidRequest(f"An image cannot be read: {reason}", param="messages", code="invalid_image")
