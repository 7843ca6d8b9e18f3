"""Runs on a folder of images that is never held in memory."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import splitaudit
from samples import grey, save
from splitaudit_core.data.images.reading.files import ImageFiles
from splitaudit_core.data.sources import Reading, load_dataset
from support import identical, write_config

PEAK = """
import resource, sys, time, splitaudit
from concurrent.futures import ThreadPoolExecutor
run = splitaudit.prepare(sys.argv[1], sys.argv[2])
with ThreadPoolExecutor() as threads:
    server = threads.submit(splitaudit.server, run / "server", listen="127.0.0.1:0", progress=False)
    while not (server.done() or (run / "server" / "address").exists()):
        time.sleep(0.05)
    splitaudit.client(run / "client-0", server=(run / "server" / "address").read_text(), progress=False)
splitaudit.score(run, progress=False)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def test_a_streamed_run_equals_one_in_memory(config, inputs, tmp_path):
    digits = np.load(inputs / "digits.npz")
    for number, (image, label) in enumerate(zip(digits["x_train"][:200], digits["y_train"], strict=False)):
        save(Image.fromarray(image), tmp_path / "images" / str(label) / f"{number}.png")
    source, brief = str(tmp_path / "images"), {"queries": 200, "fit": {"steps": 3}}
    found = {}
    for stream in (False, True):
        settings = config(
            data={"source": source, "channels": 1, "stream": stream},
            training={"clients": 1},
            attack=[{"name": "probe", "data": source, "samples": 10, **brief}, {"name": "softtrain", **brief}],
            inversion=[{"name": "decoder", "level": "L0", "steps": 3}],
            transfer={"pgd_steps": 1},
        )
        found[stream] = splitaudit.run(settings, tmp_path / str(stream), progress=False)
    assert found[True].complete
    assert isinstance(load_dataset(source, Reading(stream=True)).train.data, ImageFiles)
    assert found[True].inversions[0].mse == found[False].inversions[0].mse
    for weights in ("victim", "attacker-probe/surrogate", "attacker-softtrain/surrogate"):
        assert identical(*(tmp_path / run / f"{weights}.safetensors" for run in ("True", "False")))


@pytest.mark.slow
def test_peak_memory_stays_flat_when_a_streamed_folder_grows_tenfold(config, tmp_path):
    save(grey(0, (224, 224)), original := tmp_path / "original.bmp")
    peaks = []
    for count in (320, 3200):
        for number in range(count):
            (folder := tmp_path / f"images-{count}" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
            (folder / f"{number}.bmp").hardlink_to(original)
        settings = config(
            data={"source": str(folder.parent), "stream": True, "augment": [], "test_images": 64},
            model={"name": "for_large_images", "server_layers": 1},
            training={"clients": 1, "epochs": 1},
        )
        arguments = [write_config(tmp_path / "config.toml", settings), tmp_path / f"run-{count}"]
        peaks.append(int(subprocess.check_output([sys.executable, "-c", PEAK, *arguments], timeout=600)))
    added_pixels = (3200 - 320) * 3 * 224 * 224
    assert peaks[1] - peaks[0] < added_pixels / 3
