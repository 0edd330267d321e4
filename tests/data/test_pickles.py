import os
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gaitformer import read_sequence
from gaitformer.errors import InputError
from gaitformer.masks.arrays import unpickle_array
from gaitformer.masks.files import MAX_FILE_BYTES

ARRAY = np.arange(60, dtype=np.uint8).reshape(3, 4, 5) * 4
FORMS = {
    "plain": ARRAY,
    "fortran": np.asfortranarray(ARRAY),
    "transposed": ARRAY.transpose(1, 0, 2),
    "sliced": ARRAY[:, :, 1:3],
    "bool": ARRAY > 99,
    "empty": ARRAY[:0],
}


def read_array(path):
    return unpickle_array(path.read_bytes())


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("pickles") / "090.pkl"


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("form", FORMS)
def test_reads_what_numpy_wrote(path, form, protocol):
    path.write_bytes(pickle.dumps(FORMS[form], protocol))
    np.testing.assert_array_equal(read_array(path), FORMS[form].astype(np.uint8), strict=True)


@pytest.mark.parametrize("dtype", ["<f4", ">f8", "<f2", "<i8", ">u2"])
def test_reads_other_numbers(path, dtype):
    path.write_bytes(pickle.dumps(ARRAY.astype(dtype)))
    np.testing.assert_array_equal(read_array(path), ARRAY)


def test_reads_numpy_1(path):
    path.write_bytes(pickle.dumps(ARRAY, 3).replace(b"numpy._core", b"numpy.core"))
    np.testing.assert_array_equal(read_array(path), ARRAY)


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_a_pickle_cannot_run_code(path, tmp_path):
    path.write_bytes(pickle.dumps(Calls(os.mkdir, str(tmp_path / "made"))))
    with pytest.raises(InputError, match=r"090.pkl: refused, since it asks for '\w+.mkdir'"):
        read_sequence(path)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps(Calls(np.ndarray, (1,), "O", b"AAAAAAAA")), "other than one numpy array"),
        (pickle.dumps(Calls(np.ndarray, (2**40,), "u1")), "other than one numpy array"),
        (b"\x80\x04Nr\xff\xff\xff\x7f.", "other than one numpy array"),  # memo slot 2^31
        (b"\x80\x05\x96" + (2**36).to_bytes(8, "little") + b".", "corrupt"),  # claims 64 GiB
        (pickle.dumps(np.array([None])), "of type 'O8'"),
        (pickle.dumps(np.array(["a"])), "of type 'U1', where numbers"),
        (pickle.dumps([ARRAY]), "other than one numpy array"),
        (pickle.dumps(ARRAY)[:-20], "truncated"),
        (b"", "truncated"),
        (b"\x89PNG\r\n", "not a pickle"),
    ],
    ids=range(10),
)
def test_anything_else_is_refused(path, content, message):
    path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_array(path)


def test_a_huge_file_is_refused_unread(path):
    with path.open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match="limit of 256 MiB"):
        read_sequence(path)


@given(position=st.integers(0, 200), value=st.integers(0, 255))
def test_a_changed_byte_gives_an_array_or_an_input_error(path, position, value):
    content = bytearray(pickle.dumps(ARRAY, 4))
    content[position] = value
    path.write_bytes(content)
    try:
        assert read_array(path).size == ARRAY.size
    except InputError as error:
        assert len(str(error)) < 200
