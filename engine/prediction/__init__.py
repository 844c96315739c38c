"""Running a trained model over arrays, scenes and batches of files.

The public names are listed in __init__.pyi and load on first use, because their libraries take seconds to import.
"""

import os

import lazy_loader

# ONNX Runtime would otherwise report to its maker, with a lasting id of the machine. It reads this when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
