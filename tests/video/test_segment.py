"""The `segment` command: its folders, bad videos, and other segmenters."""

import json
import shutil
import weakref

import numpy as np
import pytest

import gaitformer
from gaitformer.errors import InputError
from gaitformer.masks.videos import is_footage
from gaitformer.simulation.rendering import write_video
from gaitformer.video.segmenters import subtract_background
from tests.helpers import gaitformer as command
from tests.video.scenes import Actor, film, leftwards, overlaps, pictures

av = pytest.importorskip("av")


@gaitformer.register("segmenter", "dim")
def dim(frames, below: int = 85, leave_out: int = 0):
    for index, frame in enumerate(frames):
        if index >= leave_out:
            yield frame[..., 1] < below


DIM = ["--segmenter", "dim", "--segmenter.below", "70"]


def test_bad_videos_are_named_and_the_others_done(videos, tmp_path, capsys):
    whole = (videos / "bo.avi").read_bytes()
    bad = {
        "between.avi": whole[: whole.index(b"00dc", len(whole) // 2)],
        "inside.avi": whole[: len(whole) * 3 // 4],
        "no-index.mp4": (videos / "ann.mp4").read_bytes()[:20000],
        "text.mov": b"text",
    }
    for name, content in bad.items():
        (tmp_path / name).write_bytes(content)
    given = [*(tmp_path / name for name in bad), tmp_path / "missing.mp4", videos / "ann.mp4"]
    assert command("segment", *given, "--out", tmp_path / "out", *DIM) == 3
    errors = capsys.readouterr().err
    assert all(f"{name}: truncated" in errors for name in bad) and "missing.mp4: does not exist" in errors
    written = sorted(x.relative_to(tmp_path / "out").as_posix() for x in tmp_path.glob("out/*/*"))
    assert written == ["ann/walk-0001", "ann/walk-0002", "ann/walks.json"]
    record = json.loads((tmp_path / "out/ann/walks.json").read_text())
    assert record["segmenter"] == {"name": "dim", "resolution": 360, "below": 70}
    for walk, folder in zip(record["walks"], sorted(tmp_path.glob("out/ann/walk-*")), strict=True):
        numbers = sorted(int(x.stem) for x in folder.iterdir())
        assert (numbers[0] / 25, numbers[-1] / 25, len(numbers)) == (
            walk["start"],
            walk["end"],
            walk["frames"],
        )


def test_videos_of_one_name_are_kept_apart_and_only_their_own_results_replaced(videos, tmp_path):
    paths, out = [tmp_path / "a/x.mp4", tmp_path / "b/x.mp4", tmp_path / "b/x.mov"], tmp_path / "out"
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        shutil.copy(videos / "ann.mp4", path)
    folders = {x.parent.relative_to(out).as_posix() for x in gaitformer.segment(paths, out, "dim").walks}
    assert folders == {"a/x", "b/x-mp4", "b/x-mov"}
    assert gaitformer.segment(paths[0], out / "a", "dim").walks
    with pytest.raises(InputError, match="holds the walks of another video"):
        gaitformer.segment(paths[1], out / "a", "dim")
    (notes := out / "a/x/walk-0001/notes.txt").write_text("mine")
    with pytest.raises(InputError, match="not overwritten"):
        gaitformer.segment(paths[0], out / "a", "dim")
    assert notes.read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--segmenter", "other"], "there is no segmenter called 'other'"),
        (["--segmenter.below", "1"], "no setting below"),
        (["--segmenter.sensitivity", "high"], "must be a number"),
        (["--segmenter", "model"], "needs a value for --segmenter.source"),
        (["--segmenter", "dim", "--segmenter.leave-out", "2"], "a mask for each frame"),
    ],
)
def test_a_wrong_segmenter_is_refused(videos, tmp_path, capsys, options, message):
    assert command("segment", videos / "bo.avi", "--out", tmp_path / "out", *options) == 1
    assert message in capsys.readouterr().err and not list(tmp_path.glob("out/*"))


def test_frames_and_masks_are_let_go_as_the_video_goes_on(tmp_path):
    held, most = [], [0, 0]

    @gaitformer.register("segmenter", "watched")
    def watched(frames):
        for mask in subtract_background(held.append(weakref.ref(x)) or x for x in frames):
            most[0] = max(most[0], sum(frame() is not None for frame in held))
            most[1] = len(list(tmp_path.glob("out/.*/old/*")))
            yield mask

    write_video(path := tmp_path / "a.mp4", list(pictures([leftwards()], np.arange(100) / 25)) * 3)
    assert len(gaitformer.segment(path, tmp_path / "out", "watched").walks) == 3
    assert 90 <= most[0] <= 125 and most[1] >= 2  # five seconds of frames, and the walks on disk


@pytest.mark.parametrize("level", [20, 232])
def test_footage_that_is_nearly_black_or_white_is_no_mask(tmp_path, level):
    rng = np.random.default_rng(0)
    write_video(
        tmp_path / "a.mp4",
        rng.normal(level, 7, (1, 64, 64, 1)).repeat(3, 3).clip(0, 255).astype(np.uint8).repeat(9, 0),
    )
    with (tmp_path / "a.mp4").open("rb") as file:
        assert is_footage(file)


@pytest.mark.parametrize("rate", [25, 30, 60])
def test_a_video_of_masks_is_read_at_25_frames_a_second(tmp_path, rate):
    actor = Actor([(0, 170), (2, 30)])
    write_video(
        tmp_path / "a.mp4", (np.dstack([actor.mask(x / rate)] * 3) for x in range(2 * rate - 1)), rate
    )
    assert gaitformer.read_sequence(tmp_path / "a.mp4").frame_numbers[:49].tolist() == list(range(49))
    assert len(gaitformer.read_sequence(tmp_path / "a.mp4").frames) in (49, 50)


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    """A tiny SegFormer, trained for a moment on frames of the rendered scene."""
    transformers = pytest.importorskip("transformers")
    import torch

    torch.manual_seed(0)
    config = transformers.SegformerConfig(
        num_encoder_blocks=1,
        depths=[1],
        sr_ratios=[16],
        hidden_sizes=[8],
        patch_sizes=[3],
        strides=[2],
        num_attention_heads=[1],
        mlp_ratios=[1],
        decoder_hidden_size=8,
        classifier_dropout_prob=0,
        initializer_range=0.3,
        id2label={0: "wall", 1: "person, someone", 2: "car"},
    )
    model, folder = transformers.SegformerForSemanticSegmentation(config), tmp_path_factory.mktemp("model")
    settings = {"image_processor_type": "SegformerImageProcessor", "size": {"height": 128, "width": 192}}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    prepare = transformers.AutoImageProcessor.from_pretrained(folder)
    pixels = prepare(list(pictures([leftwards()], [1, 2.5])), return_tensors="pt")["pixel_values"]
    masks = torch.tensor(np.stack([leftwards().mask(time) for time in (1, 2.5)]))
    labels = (torch.nn.functional.interpolate(masks[:, None].float(), (128, 192))[:, 0] > 0).long()
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(50):
        optimizer.zero_grad()
        (loss := model(pixels, labels=labels).loss).backward()
        optimizer.step()
    assert loss < 0.05
    model.save_pretrained(folder)
    return folder


def test_a_model_segments_a_walker_whom_the_camera_follows(model_folder, tmp_path):
    actor = Actor([(0, 100), (2, 100)], in_place=True)
    (folder,) = gaitformer.segment(
        film(tmp_path / "a.mp4", [actor]), tmp_path / "out", {"name": "model", "source": str(model_folder)}
    ).walks
    scores = overlaps(folder, actor)
    assert len(scores) >= 45 and scores.mean() > 0.75


def test_a_model_s_own_code_and_pickles_are_never_loaded(model_folder, videos, tmp_path):
    def refused(folder, message, **settings):
        with pytest.raises(InputError, match=message):
            choice = {"name": "model", "source": str(folder)} | settings
            gaitformer.segment(videos / "bo.avi", tmp_path / "out", choice)

    refused(model_folder, "it has wall, person, car", label="dog")
    pickled = shutil.copytree(model_folder, tmp_path / "pickled")
    (pickled / "model.safetensors").rename(pickled / "pytorch_model.bin")
    refused(pickled, "cannot load .*safetensors")
    coded = shutil.copytree(model_folder, tmp_path / "coded")
    (coded / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    auto_map = {"AutoConfig": "own.Config", "AutoModelForSemanticSegmentation": "own.Model"}
    (coded / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": auto_map}))
    refused(coded, "cannot load .*custom code")
    assert not (tmp_path / "ran").exists()
