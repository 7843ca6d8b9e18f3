"""Data that the machine cannot hold is refused before it is allocated."""

import resource
import tracemalloc
import zipfile

import numpy as np
import psutil
import pytest
from PIL import Image

import splitaudit
from splitaudit_core.data.sources import Reading, load_dataset, load_images
from splitaudit_core.runtime import memory

ROOM = 100_000_000


@pytest.fixture
def small_container(monkeypatch, tmp_path):
    (limit := tmp_path / "memory.max").write_text(f"{psutil.Process().memory_info().rss + ROOM}\n")
    monkeypatch.setattr(memory, "CONTAINER_LIMITS", (limit,))


def only_a_header(path, shape, dtype, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive, archive.open("x.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": dtype, "fortran_order": False, "shape": shape})
    return str(path)


@pytest.mark.parametrize("load", [load_dataset, load_images])
@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_huge_npz_is_refused_from_its_header(tmp_path, load, compression):
    with pytest.raises(splitaudit.InputError, match=r"huge\.npz, with x of shape .* GB of memory, and the limit is"):
        load(only_a_header(tmp_path / "huge.npz", (10**8, 3, 1024, 1024), "|u1", compression))


def test_the_copies_of_an_array_are_counted(small_container, tmp_path):
    with pytest.raises(splitaudit.InputError, match="container's limit"):
        load_images(only_a_header(tmp_path / "halves.npz", (ROOM // 400, 10, 10), "<f2"))


@pytest.mark.parametrize("dtype", [np.float16, np.uint16])
def test_converting_an_array_makes_no_whole_working_copy(tmp_path, dtype):
    np.savez_compressed(tmp_path / "wide.npz", x=(images := np.full((2000, 100, 100), 200, dtype)))
    tracemalloc.start()
    try:
        assert load_images(str(tmp_path / "wide.npz")).unique().tolist() == [200]
        assert tracemalloc.get_traced_memory()[1] < 2 * images.nbytes + 10**7
    finally:
        tracemalloc.stop()


def test_a_size_is_weighed_for_the_images_that_are_used(small_container, inputs):
    source = str(inputs / "digits.npz")
    with pytest.raises(splitaudit.InputError, match=r"1,440 images of 1x512x512 .* lower data\.size"):
        load_dataset(source, Reading((512, 512)))
    assert load_dataset(source, Reading((512, 512), train_images=2, test_images=2)).shape == (1, 512, 512)


def test_a_folder_that_may_not_be_streamed_must_fit(small_container, tmp_path):
    for number in range(10):
        Image.new("L", (4, 4)).save(tmp_path / f"{number}.png")
    with pytest.raises(splitaudit.InputError, match=r"data\.stream = true"):
        load_images(str(tmp_path), Reading((2048, 2048), stream=False))


def test_auxiliary_images_must_fit_at_the_victims_size(config, tmp_path, request):
    np.savez_compressed(tmp_path / "many.npz", x=np.zeros((2_000_000, 2, 2), np.uint8))
    settings = config(attack=[{"name": "gm", "data": str(tmp_path / "many.npz"), "queries": 2_000_000}])
    splitaudit.cuts(settings)  # Its imports are not to count against the limit.
    request.getfixturevalue("small_container")
    with pytest.raises(splitaudit.InputError, match="2,000,000 images of 1x8x8"):
        splitaudit.prepare(settings, tmp_path / "run")


def test_a_limit_on_address_space_counts(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (psutil.Process().memory_info().vms + ROOM,) * 2)
    with pytest.raises(splitaudit.InputError, match=r"limit is 0\.10 GB \(what ulimit -v leaves\)"):
        memory.require_memory(2 * ROOM, "it", "use less")


def test_an_allocation_that_fails_all_the_same_is_a_message(monkeypatch, inputs):
    monkeypatch.setattr(np.lib.format, "read_array", lambda *arguments, **options: bytes(2**60))
    with pytest.raises(splitaudit.InputError, match="the data set needs more memory"):
        load_dataset(str(inputs / "digits.npz"))
