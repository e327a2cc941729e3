from itertools import product

import pytest

from jedic import InputError
from jedic.apps.tasks.class_names import read_names
from jedic.text import read_text
from jedic.wording import amount, layer_ranges, size

TEXT = "café\nline two\n"


@pytest.mark.parametrize(
    ("encoding", "end"),
    [
        *product(["utf-8", "utf-8-sig", "utf-16"], ["\n", "\r\n", "\r"]),
        *product(["cp1252"], ["\n", "\r\n"]),
        ("macroman", "\r"),
    ],
)
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, end):
    (tmp_path / "a.txt").write_bytes(TEXT.replace("\n", end).encode(encoding))
    assert read_text(tmp_path / "a.txt", "a list") == TEXT


@pytest.mark.parametrize("encoding", ["utf-16-be", "utf-32"])
def test_an_unusual_encoding_is_refused_with_the_cure(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes(TEXT.encode(encoding))
    with pytest.raises(InputError, match="save it as UTF-8"):
        read_text(tmp_path / "a.txt", "a list")


@pytest.mark.parametrize(("encoding", "warned"), [("utf-8", False), ("cp1252", True)])
def test_names_that_are_not_unicode_get_a_warning(tmp_path, caplog, encoding, warned):
    (tmp_path / "a.names").write_bytes(TEXT.encode(encoding))
    assert read_names(tmp_path / "a.names") == ["café", "line two"]
    assert ("a.names is not Unicode" in caplog.text) == warned


def test_a_binary_file_is_not_taken_for_text(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0")
    with pytest.raises(InputError, match="binary file, not a list"):
        read_text(tmp_path / "a.txt", "a list")


def test_numbers_are_worded_briefly():
    assert [amount(999), amount(999_600), size(1_384_000)] == ["999", "1M", "1.38 MB"]
    assert (layer_ranges([7, 0, 1, 2]), layer_ranges([4])) == ("layers 0-2, 7", "layer 4")
