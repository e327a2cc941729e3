import contextlib
import json
import math
import random
from pathlib import Path

import pytest

from jedic import InputError
from jedic.options import Options
from jedic.report.inspection import inspect_model
from jedic.search.profiles import read_studies, write_studies
from tests.search.graphs import convolutions

# Every later release has to open this file as it is.
FORMAT_1 = Path(__file__).with_name("format1.profile.json")


def plan(profile, layers=4, **options):
    options = {"target": "xavier", "split": "auto", "profile": profile, **options}
    return inspect_model(convolutions(layers), Options(**options)).report


def test_a_profile_of_format_1_drives_the_search():
    report = plan(FORMAT_1)
    assert report.split == "gpu:dla0+dla1@layer1"
    assert (report.estimated_fps, report.estimated_gpu_only_fps) == pytest.approx((50, 25))


def test_a_profile_survives_being_written(tmp_path):
    write_studies(tmp_path / "p.json", read_studies(FORMAT_1))
    assert read_studies(tmp_path / "p.json") == read_studies(FORMAT_1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_editors_encoding_changes_nothing(tmp_path, encoding):
    path = tmp_path / "измерения 1.json"
    path.write_bytes(FORMAT_1.read_text().replace("\n", " \r\n").encode(encoding))
    assert read_studies(path) == read_studies(FORMAT_1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"layers": 5}, "no measurements of convolutions at this input size"),
        ({"target": "orin"}, "--target xavier --precision fp16"),
        ({"precision": "int8"}, "--target xavier --precision fp16"),
    ],
)
def test_measurements_of_something_else_are_refused(options, words):
    with pytest.raises(InputError, match=words):
        plan(FORMAT_1, **options)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"format": 1', '"format": 2', "newer than this jedic reads"),
        ('"studies"', '"stages"', "is not a profile"),
        ("1000.0, 1000.0,", "", "not one for each layer"),
        ("1000.0, 1000.0,", "NaN, -1,", "damaged"),
        ('"streams": [2]', '"streams": [2, 2]', "damaged"),
        ('"split": "gpu"', '"split": "gpu:gpu"', "damaged"),
        ('"split": "gpu"', '"split": "tpu"', "damaged"),
        ('"convolutions"', '"\\ud800"', "damaged"),
        ("}\n ]\n}", "", "not valid JSON"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(tmp_path, old, new, words):
    path = tmp_path / "p.json"
    path.write_text(FORMAT_1.read_text().replace(old, new))
    with pytest.raises(InputError, match=words):
        plan(path)


def slots(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], (dict, list)):
            yield from slots(value[key])


def test_any_change_gives_an_estimate_or_an_input_error(tmp_path):
    chance, path, opened = random.Random(0), tmp_path / "p.json", 0
    odd = [None, -1, 0, 1e-300, 1e9, 10**30, math.inf, math.nan, "", "é", [], {}, [0] * 4, True]
    for _ in range(300):
        fields = json.loads(FORMAT_1.read_text())
        holder, key = chance.choice(list(slots(fields)))
        holder[key] = chance.choice(odd)
        if chance.random() < 0.1:
            del holder[key]
        data = bytearray(json.dumps(fields).encode())
        if chance.random() < 0.2:
            data[chance.randrange(len(data))] = chance.randrange(256)
        path.write_bytes(data)
        with contextlib.suppress(InputError):
            read_studies(path)
            assert 0 < plan(path, split="gpu:dla").estimated_fps < math.inf
            opened += 1
    assert 10 < opened < 200
