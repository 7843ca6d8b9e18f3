"""Reading a folder of class folders, as people really keep them."""

import re
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any, Literal

import numpy as np
from PIL import ExifTags

from splitaudit_core.data.images.reading.decoding import opened
from splitaudit_core.data.images.reading.files import ImageFiles, depth_of_files
from splitaudit_core.errors import InputError

ClassOrder = Literal["names", "numbers"]

IMAGE_ENDINGS = {
    ".avif",
    ".bmp",
    ".gif",
    ".jfif",
    ".jpe",
    ".jpeg",
    ".jpg",
    ".pbm",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
}
UNREADABLE_ENDINGS = {".cr2", ".dcm", ".dng", ".heic", ".heif", ".jxl", ".nef"}  # Images, so not to be skipped unseen.
TRAINING_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation")  # The first that has class folders is used.
LARGEST_DEFAULT_SIDE = 224
SIZE_SAMPLE = 200
QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations.


def read_folder(
    root: Path, size: tuple[int, int] | None, order: ClassOrder | None, *, labelled: bool
) -> dict[str, Any]:
    """`ImageFiles` and arrays of labels, under the names that an .npz would use."""
    parts = _parts(root) if labelled else _unlabelled_parts(root)
    if not parts["train"]:
        if labelled or not (files := list(_images(root))):
            raise InputError(f"{root} has no folder of images in it: put each class's images in a folder of its own")
        parts = {"train": {"": files}}
    if unknown := sorted(parts.get("test", {}).keys() - parts["train"].keys()):
        raise InputError(f"{root}: the class {unknown[0]} has test images, but no training images")
    files = [path for classes in parts.values() for paths in classes.values() for path in paths]
    size = size or _usual_size(files)
    labels = _labels(root, sorted(parts["train"]), order) if labelled else {}
    depth = depth_of_files(files)
    arrays: dict[str, Any] = {}
    for part, classes in parts.items():
        paths = [path for paths in classes.values() for path in paths]
        arrays[f"x_{part}"] = ImageFiles.of(paths, size, depth)
        if "" not in classes:
            arrays[f"y_{part}"] = np.array([labels.get(name, name) for name, paths in classes.items() for _ in paths])
    return arrays


def _parts(root: Path) -> dict[str, dict[str, list[str]]]:
    """Each part's files, by class."""
    folders = {re.sub(r"[ _-]?(set|data|images)$", "", each.name.lower()): each for each in _subfolders(root)}
    if len(_subfolders(root)) == 1 and _classes(only := next(iter(folders.values()))):
        return _parts(only)  # As an archive unpacks, or with train/ alone.
    # "train" may also be a class, beside "car" and "plane", and then it holds no class folders.
    training = next(filter(None, (_classes(folders[name]) for name in TRAINING_NAMES if name in folders)), None)
    if training is None:
        if folders.keys() & TRAINING_NAMES and folders.keys() <= {*TRAINING_NAMES, *TEST_NAMES}:
            return {"train": {}}
        inner = [{each.name for each in _subfolders(folder)} for folder in folders.values()]
        if len(inner) > 1 and len(inner[0]) > 1 and all(names == inner[0] for names in inner):
            raise InputError(
                f"every folder of {root} holds the same folders, so either could be the classes: "
                "name the parts train and test, or put each class's images directly in its folder"
            )
        return {"train": _classes(root)}
    for name, folder in folders.items():
        if name not in (*TRAINING_NAMES, *TEST_NAMES) and any(_images(folder)):
            raise InputError(f"{folder} has images, but is neither the training set nor the test set: move it away")
    test = next(filter(None, (_classes(folders[name]) for name in TEST_NAMES if name in folders)), None)
    if not test and (flat := [folders[name] for name in TEST_NAMES if name in folders and any(_images(folders[name]))]):
        raise InputError(
            f"{flat[0]} has no class folders: sort its images into some, or give the training folder as data.source "
            "to have a fifth of it held out"
        )
    return {"train": training} | ({"test": test} if test else {})


def _unlabelled_parts(root: Path) -> dict[str, dict[str, list[str]]]:
    """Where classes do not matter, no layout is ambiguous."""
    try:
        return _parts(root)
    except InputError:
        return {"train": {}}


def _classes(folder: Path) -> dict[str, list[str]]:
    found = {each.name: list(_images(each)) for each in _subfolders(folder)}
    return {name: paths for name, paths in found.items() if paths}


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in _entries(folder) if path.is_dir()]


def _entries(folder: Path) -> list[Path]:
    """Without what systems and editors leave behind. The order owes nothing to a file's ending."""
    try:
        paths = [path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX", "@eaDir"))]
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from None
    return sorted(paths, key=lambda path: (path.name if path.is_dir() else path.stem, path.name))


def _images(folder: Path) -> Iterator[str]:
    for path in _entries(folder):
        if path.is_dir():
            if not folder.resolve().is_relative_to(path.resolve()):  # A link may lead back up.
                yield from _images(path)
        elif path.suffix.lower() in IMAGE_ENDINGS:
            yield str(path)
        elif path.suffix.lower() in UNREADABLE_ENDINGS:
            raise InputError(f"cannot read {path}: convert it to PNG or JPEG")


def _labels(root: Path, names: list[str], order: ClassOrder | None) -> dict[str, int]:
    """Empty where the classes are to be numbered in the sorted order of their names, as torchvision does."""
    if not all(name.isdecimal() for name in names):
        if order == "numbers":
            raise InputError(
                f'data.class_order is "numbers", but not every class folder of {root} is named by a number'
            )
        return {}
    if order is None and names != sorted(names, key=int):
        raise InputError(
            f'{root} has classes named by numbers, and "10" sorts before "2". Set data.class_order to "names" if the '
            "model was trained with torchvision's ImageFolder, or to \"numbers\" if each name is its output's number"
        )
    return {name: int(name) for name in names} if order == "numbers" else {}


def _usual_size(files: list[str]) -> tuple[int, int]:
    """The size that the images share, or else a square of their median shorter side."""
    sizes = []
    for path in files[:: max(1, len(files) // SIZE_SAMPLE)]:
        with opened(path) as image:
            turned = image.getexif().get(ExifTags.Base.Orientation) in QUARTER_TURNS
            sizes.append((image.width, image.height) if turned else (image.height, image.width))
    if len(set(sizes)) == 1 and max(sizes[0]) <= LARGEST_DEFAULT_SIDE:
        return sizes[0]
    side = min(LARGEST_DEFAULT_SIDE, round(median(map(min, sizes))))
    return side, side
