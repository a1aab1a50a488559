"""Image files as people have them, and as they break."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps
from transformers.image_transforms import convert_to_rgb

from ltserve.images import files
from ltserve.spec.errors import InvalidRequest
from tests.images.checkpoints import picture, saved

PHOTO = picture(40, 60)


def claiming(width, height):
    """A PNG file whose header has this size."""
    data, header = saved(PHOTO), b"IHDR" + struct.pack(">II5B", width, height, 8, 2, 0, 0, 0)
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def rotated(orientation):
    (exif := Image.Exif())[0x0112] = orientation
    return {"exif": exif}


def translucent(mode):
    (image := PHOTO.convert(mode)).putalpha(picture(40, 60, 1).convert("L"))
    return image


@pytest.mark.parametrize(
    "data",
    [
        *(saved(PHOTO, format) for format in files.FORMATS),
        *(saved(PHOTO, format, **rotated(way)) for format in ("JPEG", "PNG", "WEBP") for way in (3, 5, 6)),
        *(saved(PHOTO.convert(mode)) for mode in ("L", "P", "1")),
        *(saved(PHOTO.convert(mode), "JPEG", progressive=True) for mode in ("L", "CMYK")),
        *(saved(translucent(mode), format) for mode in ("RGB", "L") for format in ("PNG", "WEBP")),
        saved(PHOTO.convert("P"), "GIF", transparency=int(np.array(PHOTO.convert("P"))[0, 0])),
        saved(PHOTO, "GIF", save_all=True, append_images=[picture(40, 60, 2)]),
    ],
    ids=len,
)
def test_pixels_are_those_of_transformers_image_processors(data):
    theirs = Image.fromarray(convert_to_rgb(ImageOps.exif_transpose(Image.open(io.BytesIO(data))), return_numpy=True))
    (file,) = files.checked([(files.from_data_url(files.to_data_url(data)), False)])
    with files.decoded(file.data) as ours:
        assert (file.width, file.height) == theirs.size
        assert ours.tobytes() == theirs.tobytes()


def test_sixteen_bit_gray_is_scaled_and_not_clipped():
    gray = PHOTO.convert("L")
    with files.decoded(saved(Image.fromarray(np.array(gray).astype(np.uint16) * 257))) as ours:
        assert np.abs(np.array(ours).astype(int) - np.array(gray.convert("RGB"))).max() <= 1


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("images", "words"),
    [
        *(([saved(PHOTO, format)[:-200]], "damaged") for format in files.FORMATS),
        ([b"Dear Sir,\n"], "not a PNG, JPEG, WebP or GIF"),
        ([b""], "not a PNG"),
        ([saved(PHOTO, "TIFF")], "not a PNG"),
        ([claiming(9000, 6000)], "9000 by 6000 pixels"),
        ([claiming(50_000_000, 1)], "on a side"),
        ([claiming(10000, 10000)], "limit"),
        ([claiming(2**30, 2**30)], "limit"),
        ([claiming(8000, 6000)] * 5, "240000000 pixels"),
        ([saved(PHOTO) + bytes(files.MAX_BYTES)], "bytes"),
        ([saved(PHOTO)] * 65, "65 images"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_refused(images, words):
    with pytest.raises(InvalidRequest, match=words):
        files.checked([(data, False) for data in images])
