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
    assert labelled([*paths, stranger], whole, prefer=dataset).dataset.name == "custom"
    assert labelled([*paths, stranger], whole, dataset=dataset).dataset.name == dataset


def test_own_data_that_resembles_a_dataset_is_told_so():
    assert "like CASIA-B, which has no 001/nm-01/045" in labelled(grid("001 002", "nm-01", "045 090")).note


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize(
    "paths",
    [
        grid("mon tue", "a b c", "w"),
        grid("a b c", "take1 take2 take3 take4", "00 45"),
        [*grid("mon tue", "a b c", "w"), "wed/a/w", *grid("mon tue", "d", "w")],
        grid("day1 day2 day3", "a b", "w"),
        grid("cam1 cam2", "a b"),
        grid("2024-01-01 2024-01-02", "a", "w"),
        grid("mon tue wed", "a b", "w"),
        grid("indoor outdoor", "a b", "w"),
        grid("session_a session_b", "a b", "w"),
        grid("hall yard", "p01 p02", "w"),
        grid("wrapper", "a b", "w"),
        grid("train", "a b", "w") + grid("test", "c", "w"),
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
        grid("a b c", "x y z", "00 45"),
        grid("a b", "take1 take2 take3", "00"),
        grid("a b", "normal bag coat", "000 090"),
        grid("1 2", "nm-01 nm-02 bg-01", "000 045"),
        [f"{name}/{name}{n}/w" for name in "ab" for n in range(5)],
    ],
)
def test_a_clear_tree_needs_none(paths):
    assert [label.subject for label in labelled(paths).labels] == [path[0] for path in paths]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("mon/a/w", ("a", "mon-w", "")),
        ("mon/a/coat/090", ("a", "mon-coat", "090")),
        ("cam2/a/w", ("a", "w", "cam2")),
        ("mon/a/cam2/w", ("a", "mon-w", "cam2")),
        ("mon/a/090/walk1", ("a", "mon-walk1", "090")),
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
