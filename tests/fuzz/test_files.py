"""Fuzzes the readers of users' files: each either raises an `LtserveError` or returns a valid result."""

import contextlib
import gzip
import json

import pytest

from ltserve.compile.outline import shape_of
from ltserve.data import reader
from ltserve.images import files
from ltserve.spec.errors import LtserveError
from ltserve.spec.options import BuildSpec
from ltserve.spec.training import DataSource
from tests.checkpoints import VARIETIES, tiny_config
from tests.data.forms import COLUMNS, FORMATS, SHAPES, rows_of
from tests.fuzz.mutations import bytes_changed, cases, value_changed
from tests.images.checkpoints import picture, saved
from tests.quant.test_families import CONFIGS


def lines_of(path, shape):
    lines = []
    with contextlib.suppress(LtserveError):
        reader.scan(DataSource(str(path)), "the file", lines.append, columns=COLUMNS if shape == "columns" else None)
    return lines


@pytest.mark.parametrize("name", FORMATS)
def test_damaged_training_data(name, tmp_path):
    accepted = 0
    for rng in cases(40):
        data = FORMATS[name](rows_of(shape := rng.choice(list(SHAPES))))
        (path := tmp_path / name).write_bytes(bytes_changed(rng, gzip.compress(data) if rng.random() < 0.1 else data))
        accepted += bool(lines_of(path, shape))
    assert accepted


@pytest.mark.parametrize("shape", SHAPES)
def test_a_record_with_an_odd_value(shape, tmp_path):
    for rng in cases(100):
        good, odd = rows_of(shape)[:2]
        (path := tmp_path / "data.jsonl").write_text(f"{json.dumps(good)}\n{json.dumps(value_changed(rng, odd))}")
        assert lines_of(path, shape)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("format", files.FORMATS)
def test_a_damaged_image(format):
    data, refused = saved(picture(20, 30), format), 0
    for rng in cases(100):
        try:
            (file,) = files.checked([(bytes_changed(rng, data, end=rng.choice([60, None])), False)])
        except LtserveError:
            refused += 1
            continue
        with files.decoded(file.data) as image:
            assert (image.mode, image.size) == ("RGB", (file.width, file.height))
    assert refused


@pytest.mark.parametrize("model_type", VARIETIES)
def test_a_config_with_an_odd_value(model_type, tmp_path):
    config = json.loads(tiny_config(model_type, **VARIETIES[model_type]).to_json_string())
    for rng in cases(5):
        quantization = {"quantization_config": rng.choice(list(CONFIGS.values()))} if rng.random() < 0.2 else {}
        odd = config | value_changed(rng, quantization) if quantization else value_changed(rng, config)
        (tmp_path / "config.json").write_text(json.dumps(odd))
        with contextlib.suppress(LtserveError):
            assert shape_of(BuildSpec(str(tmp_path))).ranks[0].weight_bytes > 0
