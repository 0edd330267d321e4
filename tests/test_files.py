import os

import pytest

from gaitformer.runtime.outputs import csv_bytes, replacing, write_atomically


def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(tmp_path):
    write_atomically(tmp_path / "a", b"old")
    with pytest.raises(ZeroDivisionError), replacing(tmp_path / "a") as file:
        file.write(b"new" * (1 // 0))
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("a", b"old")]


def test_links_and_pipes_are_written_through_not_replaced(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "target")
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    for name in ("link", "pipe"):
        write_atomically(tmp_path / name, b"new")
    assert (tmp_path / "target").read_bytes() == os.read(reader, 9) == b"new"
    assert (tmp_path / "link").is_symlink() and (tmp_path / "pipe").is_fifo()
    os.close(reader)


def test_text_stays_text_in_a_csv():
    assert csv_bytes([["=1+1", "@a", "a,b", -1, None]], "utf-8") == b"'=1+1,'@a,\"a,b\",-1,\r\n"
