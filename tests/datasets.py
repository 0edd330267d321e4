"""Synthetic walkers, written as each dataset is distributed."""

import io
import pickle
import tarfile
import zipfile
from functools import cache

import numpy as np
from PIL import Image

from gaitformer.simulation.walkers import draw_person, film, render_walk


@cache
def walk(subject, take=0, view="090", frames=6):
    """Aligned [T, 64, 44]. Do not change it."""
    person = draw_person(np.random.default_rng(subject))
    return render_walk(person, "nm", view, frames, np.random.default_rng([subject, take]))


def raw_walk(*arguments, size=(96, 128)):
    return film(walk(*arguments), size)


def encode(image, format="PNG", **options):
    content = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(content, format, **options)
    return content.getvalue()


def as_images(folder, frames, name="{:04d}.png"):
    return {f"{folder}/{name.format(number)}": encode(frame) for number, frame in enumerate(frames, 1)}


def as_pickle(folder, frames):
    return {f"{folder}/{folder.rpartition('/')[2]}.pkl": pickle.dumps(frames)}


def merge(parts):
    return {name: content for part in parts for name, content in part.items()}


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def zip_bytes(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def tar_bytes(files, compression="gz"):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode=f"w:{compression}") as archive:
        for name, data in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return content.getvalue()


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def casia_b_files(subjects):
    return merge(
        as_images(
            f"{s:03d}/{condition}/{view}", raw_walk(s, take, view), f"{s:03d}-{condition}-{view}-{{:03d}}.png"
        )
        for s in subjects
        for take, condition in enumerate(("nm-01", "nm-05"))
        for view in ("054", "090")
    )


def ou_mvlp_files(subjects):
    return merge(
        as_images(f"Silhouette_{view}-{take:02d}/{s:05d}", raw_walk(s, take, view))
        for s in subjects
        for take in (0, 1)
        for view in ("030", "090")
    )


def grew_files(trained=4, tested=10, probes=3, distractors=2):
    """Test ids collide with training ids. Probe `pN` is a copy of a gallery sequence of subject N."""

    def sequence(folder, *who):
        frames = np.pad(walk(*who, "090", 3), ((0, 0), (0, 0), (10, 10)))
        extras = {f"{folder}/{folder[-4:]}_gei.png": encode(frames.mean(axis=0).astype(np.uint8))}
        return as_images(folder, frames, "{:05d}.png") | extras | {f"{folder}/00001_2d_pose.txt": b"1,2"}

    return merge(
        [sequence(f"train/{s:05d}/t{s}x{take}", s, take) for s in range(1, trained + 1) for take in (0, 1)]
        + [
            sequence(f"test/gallery/{s:05d}/g{s}x{take}", 100 + s, take)
            for s in range(1, tested + 1)
            for take in (0, 1)
        ]
        + [sequence(f"test/probe/p{s}", 100 + s, 1) for s in range(1, probes + 1)]
        + [sequence(f"distractors/d{s}", 200 + s, 0) for s in range(distractors)]
    )


def gait3d_files(subjects):
    return merge(
        as_images(
            f"2D_Silhouettes/{s:04d}/camid{take}_videoid2/seq0", raw_walk(s, take), "human_crop_f{:05d}.png"
        )
        | {f"2D_Poses/{s:04d}/camid{take}_videoid2/seq0/human_crop_f00001.txt": b"1"}
        for s in subjects
        for take in range(3)
    )


def own_files(names):
    return merge(
        as_images(f"{name}/walk {take}", raw_walk(s, take))
        for s, name in enumerate(names)
        for take in range(2)
    )
