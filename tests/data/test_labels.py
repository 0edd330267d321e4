"""Who is who, from the folders' names alone."""

from itertools import product

import pytest

from gaitformer.data.labels import Naming, Tree, UnclearSubjects, label_tree


def grid(*levels):
    return ["/".join(names) for names in product(*map(str.split, levels))]


def labelled(paths, whole=True, **naming):
    tree = Tree("tree", ("/", "tree"), [tuple(path.split("/")) for path in paths])
    return label_tree(tree, Naming(**naming), whole)


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize(
    ("paths", "stranger", "dataset"),
    [
        (["001/nm-01/000", "124/cl-02/180"], "125/nm-01/090", "casia-b"),
        (["001/nm-01/000", "124/cl-02/180"], "001/nm-07/090", "casia-b"),
        (["001/nm-01/000", "124/cl-02/180"], "001/nm-01/045", "casia-b"),
        (["001/nm-01/000", "124/cl-02/180"], "001/nm-01/left", "casia-b"),
        (["001/nm-01/000", "124/cl-02/180"], "alice/nm-01/090", "casia-b"),
        (["00001/00/015", "10307/01/270"], "00001/00/120", "ou-mvlp"),
        (["00001/00/015", "10307/01/270"], "20000/00/015", "ou-mvlp"),
        (["0000/camid0_videoid2/seq0", "3999/camid1_videoid2/seq1"], "0001/door/seq0", "gait3d"),
        (["00001train/00/a", "00001/01/b"], "7/01/c", "grew"),
    ],
)
def test_a_subset_is_the_dataset_but_one_stranger_makes_it_own_data(paths, stranger, dataset, whole):
    assert labelled(paths, whole).dataset.name == dataset
    assert labelled([*paths, stranger], whole, prefer=dataset, subject_level=1).dataset.name == "custom"
    assert labelled([*paths, stranger], whole, dataset=dataset).dataset.name == dataset


def test_own_data_that_resembles_a_dataset_is_told_so():
    paths, note = grid("001 002", "nm-01", "045 090"), "like CASIA-B, which has no 001/nm-01/045"
    assert note in labelled(paths, subject_level=1).note
    with pytest.raises(UnclearSubjects, match=note):
        labelled(paths)


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize(
    "paths",
    [
        grid("patients", "001 002", "walk1") + grid("controls", "021", "walk1"),
        grid("north", "ann", "w1") + grid("south", "di", "w1"),
        grid("000 090", "ann bo", "w1"),
        grid("mon tue", "a b c", "w"),
        grid("a b c", "take1 take2 take3 take4", "00 45"),
        grid("a b", "normal bag coat", "000 090"),
        grid("wrapper", "a b", "w"),
        grid("walk1 walk2", "a b"),
    ],
)
def test_an_unclear_tree_needs_a_level(paths, whole):
    with pytest.raises(UnclearSubjects, match="--subject-level"):
        labelled(paths, whole)
    for level in (1, 2):
        found = labelled(paths, whole, subject_level=level).labels
        assert [label.subject for label in found] == [path.split("/")[level - 1] for path in paths]


@pytest.mark.parametrize(
    "paths",
    [
        grid("a b", "w1 w2 w3 w4"),
        grid("1 2", "01 02"),
        grid("a b"),
    ],
)
def test_a_clear_tree_needs_none(paths):
    assert [label.subject for label in labelled(paths).labels] == [path[0] for path in paths]


def test_a_partition_file_says_who_the_people_are():
    paths = grid("patients controls", "ann bo", "walk1")
    assert {x.subject for x in labelled(paths, people=frozenset(["ann", "bo", "cy"])).labels} == {"ann", "bo"}
    with pytest.raises(UnclearSubjects):
        labelled(paths, people=frozenset(["cy"]))


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("mon/a/w", ("a", "mon-w", "")),
        ("mon/a/coat/090", ("a", "mon-coat", "090")),
        ("cam2/a/w", ("a", "w", "cam2")),
        ("mon/a/cam2/w", ("a", "mon-w", "cam2")),
        ("mon/a/090/walk1", ("a", "mon-090-walk1", "")),
        ("mon/a/IMG_7/walk-0001", ("a", "mon-IMG_7-walk-0001", "")),
        ("mon/a/day1/walk1", ("a", "mon-day1-walk1", "")),
        ("stray", None),
    ],
)
def test_conditions_and_views_around_a_deeper_subject(path, expected):
    (label,) = labelled([path], subject_level=2).labels
    assert (label and label[:3]) == expected


@pytest.mark.parametrize("naming", [{}, {"subject_level": 2}, {"dataset": "custom"}])
def test_a_probe_has_a_subject_only_if_it_lies_as_the_gallery_s_walks_do(naming):
    paths = ["gallery/1/w", "gallery/2/w", "probe/1", "probe/2/w", "probe/x/w"]
    assert [label.subject for label in labelled(paths, **naming).labels] == ["1", "2", "", "2", ""]


def test_a_folder_of_probes_among_people_is_nobody():
    assert [label.subject for label in labelled(["a/w", "b/w", "Query/1"]).labels] == ["a", "b", ""]
