import json

import pytest

from gaitformer.config.split import SplitConfig
from gaitformer.data.description import dataset_named
from gaitformer.data.partitions import Partition, as_settings, choose_split, read_partition
from gaitformer.errors import InputError
from gaitformer.masks.sequence import Label

SETS = {"TRAIN_SET": ["00001", "00003"], "TEST_SET": ["00002", "00004", "10307"]}
TABLE = "Training subject ID,Testing subject ID\n00001,00002\n00003,00004\n,10307\n"
FILES = {
    "JSON": json.dumps(SETS).encode(),
    "JSON from Notepad": json.dumps(SETS, indent=1).replace("\n", "\r\n").encode("utf-8-sig"),
    "JSON from PowerShell": json.dumps(SETS).encode("utf-16"),
    "JSON of numbers": json.dumps({key: list(map(int, names)) for key, names in SETS.items()}).encode(),
    "CSV": TABLE.encode(),
    "CSV from Excel": TABLE.replace("0000", "").replace("\n", "\r\n").encode("utf-8-sig"),
    "semicolons": TABLE.replace(",", ";").encode(),
    "Unicode text": TABLE.replace(",", "\t").encode("utf-16"),
    "old Mac": TABLE.replace("\n", "\r").encode(),
    "title and empty rows": f"Train and test,\n,\n{TABLE},\n,\n".encode(),
    "pandas": b",train,test\n0,1.0,2\n1,3.0,4\n2,,10307\n",
    "swapped columns": b'TEST_SET, TRAIN_SET\n2, 1\n4, 3\n"10,307"\n',
    "no header": TABLE.partition("\n")[2].encode(),
    "another language": ("学習,評価\n" + TABLE.partition("\n")[2]).encode(),
}


@pytest.mark.parametrize("form", FILES)
def test_a_partition_file_as_people_save_it(tmp_path, form):
    (tmp_path / "split").write_bytes(FILES[form])
    assert read_partition(tmp_path / "split") == Partition("split", {"1", "3"}, {"2", "4", "10307"})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"TRAIN_SET": ["1"]}', "expected TRAIN_SET and TEST_SET"),
        (b'{"TRAIN_SET": ["01"], "TEST_SET": [1]}', "subject 1 is among both"),
        (b'{"TRAIN_SET": "1", "TEST_SET": []}', "TRAIN_SET must be a list"),
        (b'{"TRAIN_SET": [], "TEST_SET": [], "TEST_SET": []}', "given twice"),
        (b'{"TRAIN_SET": [], "TEST_SET": [], "probe_set": []}', "unknown key 'probe_set'"),
        (
            b'{"TRAIN_SET": [], "TEST_SET": [], "PROBE_SET": ["a"], "GALLERY_SET": ["a"]}',
            "both a probe and in",
        ),
        (b'{"TRAIN_SET": ["1"', "line 1 column"),
        ("train,test\nZoë,Al\n".encode("cp1252"), "save it as JSON or as CSV UTF-8"),
        (b"alice,bob\ncarol,dave\n", "header names a training column"),
        (b"subject,side\n1,train\n2,test\n", "header names a training column"),
        (b"0,1,2\n1,3,4\n", "more than two columns"),
        (b"", "expected JSON"),
    ],
)
def test_a_bad_partition_file_is_named(tmp_path, content, message):
    (tmp_path / "split").write_bytes(content)
    with pytest.raises(InputError, match=f"split.*{message}"):
        read_partition(tmp_path / "split")


def test_subjects_may_be_called_train_and_test_too(tmp_path):
    (tmp_path / "split").write_text("train,test\na,b\ntrain_c,test_d\n")
    assert read_partition(tmp_path / "split") == Partition("split", {"a", "train_c"}, {"b", "test_d"})


def people(*names):
    return [Label(str(name), "", "") for name in names]


def test_the_official_splits():
    casia_b, ou_mvlp = (
        choose_split(dataset_named(name), [], SplitConfig(), None) for name in ("casia-b", "ou-mvlp")
    )
    assert (len(casia_b.train), len(casia_b.test), min(map(int, casia_b.test))) == (74, 50, 75)
    assert (len(ou_mvlp.train), len(ou_mvlp.test)) == (5153, 5154)
    assert {"1", "10305"} <= ou_mvlp.train and {"2", "10306", "10307"} <= ou_mvlp.test
    grew = choose_split(
        dataset_named("grew"), people("00001train", "00001", "probe", "distractor"), SplitConfig(), None
    )
    assert (grew.train, grew.test) == ({"00001train"}, {"1"})
    with pytest.raises(InputError, match="--partition"):
        choose_split(dataset_named("gait3d"), people(1), SplitConfig(), None)


def test_a_seeded_share():
    def tested(order=1, **settings):
        return choose_split(
            dataset_named("custom"), people(*range(20))[::order], SplitConfig(**settings), None
        ).test

    assert len(tested()) == 6 and tested() == tested(-1) != tested(seed=1)
    assert [len(tested(test_share=share)) for share in (0, 0.001, 0.5, 0.999)] == [0, 1, 10, 19]


def test_ranges_amend_the_official_split_without_leaking_into_it():
    assert len(choose_split(dataset_named("casia-b"), [], SplitConfig(train="001-062"), None).test) == 50
    with pytest.raises(InputError, match="subject 75 is among both"):
        choose_split(dataset_named("casia-b"), [], SplitConfig(train="001-080"), None)


@pytest.mark.parametrize(
    ("dataset", "config", "expected"),
    [
        ("casia-b", SplitConfig(), SplitConfig("casia-b", "001-074", "075-124")),
        ("ou-mvlp", SplitConfig(train="1-5", test="6-9"), SplitConfig("ou-mvlp", "1-5", "6-9")),
        ("custom", SplitConfig(test_share=0.5), SplitConfig("custom", partition="file")),
    ],
)
def test_a_run_records_its_split_whole(dataset, config, expected):
    partition = choose_split(dataset_named(dataset), people(*range(9)), config, None)
    assert as_settings(dataset_named(dataset), config, partition, "file") == expected
