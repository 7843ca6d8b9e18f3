"""With this folder on PYTHONPATH, every Python process gets the stand-in GPU before it imports torch."""

import os

if os.environ.get("CUDA_VISIBLE_DEVICES") != "":
    import standin_device  # noqa: F401
