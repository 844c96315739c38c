"""A trained model as a function from raw pixels to probabilities, and how ONNX Runtime runs one."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from engine.card import Card
from engine.machine import cores

EXPORT_VERSION = 1
METADATA_KEY = "mansard"
INPUT, OUTPUT = "image", "output"


@dataclass(frozen=True)
class Network:
    # From raw float32 N×C×H×W pixels of any size, with NaN for no data, to N×K×H×W maps or a classifier's N×K scores.
    # For an object model, see `object_network`.
    run: Callable[..., Any]
    card: Card
    outputs: list[str]  # The name of each of the K channels.
    window: int  # The window size that suits it.
    runtime: str
    digest: str = ""  # Of the file that it came from.

    def metadata(self) -> str:
        facts = {"card": self.card.to_dict(), "outputs": self.outputs, "window": self.window}
        return json.dumps({"format_version": EXPORT_VERSION, **facts})


def onnx_network(content: bytes, name: str, device: str = "cpu") -> Network:
    """Open an export. It is given as bytes, so that it can't name files beside it to be read."""
    session = _start_session(content, name, device)
    stored = session.get_modelmeta().custom_metadata_map
    if METADATA_KEY not in stored:
        raise ValueError(f"{name} doesn't say how its imagery is read: it wasn't written by `mansard export`")
    facts = json.loads(stored[METADATA_KEY])
    if (version := facts["format_version"]) > EXPORT_VERSION:
        raise ValueError(f"{name} has format version {version}, and this release reads {EXPORT_VERSION}: upgrade")

    def run(images: np.ndarray) -> np.ndarray:
        return session.run(None, {INPUT: images})[0]

    return Network(run, Card.from_dict(facts["card"]), facts["outputs"], facts["window"], f"ONNX Runtime on {device}")


def _start_session(content: bytes, name: str, device: str) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = _thread_count()
    options.log_severity_level = 4  # Errors are raised anyway.
    # Windows differ in size, and a plan for each size would be allocated anew.
    options.enable_mem_pattern = False
    # Between windows, reading and polygonizing need the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    providers: list[Any] = ["CPUExecutionProvider"]
    if device != "cpu":
        if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
            raise ValueError(f"running {name} on {device} needs the package onnxruntime-gpu; a checkpoint doesn't")
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.partition(":")[2] or 0, "use_tf32": 0}))
    try:
        return onnxruntime.InferenceSession(content, options, providers)
    except Exception as error:  # ONNX Runtime's errors have no common base.
        raise ValueError(f"{name} is damaged, or is no ONNX model: {error}") from error


def _thread_count() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    # With several ranks, that is torchrun's blanket 1.
    return int(asked) if asked.isdigit() and os.environ.get("LOCAL_WORLD_SIZE", "1") == "1" else cores()
