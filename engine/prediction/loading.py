"""Opening a checkpoint or an export with the quickest runtime that can run it."""

import contextlib
import hashlib
import logging
import os
import re
import tempfile
from collections.abc import Mapping, Set
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

from engine.machine import has_cuda_driver
from engine.prediction.network import Network, onnx_network

log = logging.getLogger(__name__)

RUNTIMES = "auto", "onnx", "torch"
CACHED_EXPORTS = 8
# An export depends on the code that built the model, as well as on its weights.
_LIBRARIES = "torch", "torchvision", "timm", "segmentation-models-pytorch", "transformers"
_OUR_CODE = "models/*.py", "imagery/normalize.py", "engine/**/*.py"


def load_network(
    path: str | Path,
    device: str = "auto",
    runtime: str = "auto",
    trust: bool | Set[str] = False,
    described: Mapping[str, Any] | None = None,
) -> Network:
    """Open a checkpoint, or an `.onnx` file from `engine.export`. `trust` and `described` are `load_bundle`'s.

    On the CPU a checkpoint is exported and run by ONNX Runtime. The export is cached, so later runs never import torch.
    """
    path = Path(path)
    if runtime not in RUNTIMES:
        raise ValueError(f"the runtime must be one of {', '.join(RUNTIMES)}, not {runtime!r}")
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise ValueError(f"the device must be auto, cpu, cuda or cuda:N, not {device!r}")
    if not path.is_file():
        raise FileNotFoundError(f"There is no checkpoint or exported model at {path}")
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if described:
        digest = hashlib.sha256(repr((digest, described)).encode()).hexdigest()
    if path.suffix.lower() != ".onnx":
        network = _from_checkpoint(path, digest, _choose_device(device), runtime, trust, described)
    elif runtime == "torch":
        raise ValueError(f"{path} is an export, which PyTorch can't run: give the checkpoint")
    else:
        network = onnx_network(path.read_bytes(), str(path), "cpu" if device == "auto" else _choose_device(device))
    for caveat in network.card.caveats:
        log.warning("%s", caveat)
    return replace(network, digest=digest)


def _from_checkpoint(
    path: Path, digest: str, device: str, runtime: str, trust: bool | Set[str], described: Mapping[str, Any] | None
) -> Network:
    wants_onnx = runtime == "onnx" or (runtime == "auto" and device == "cpu")
    # A trusted model's code is the user's, and may have changed. Nor may a later run skip the question of trust.
    entry = _cache_entry(digest) if wants_onnx and not trust else None
    with contextlib.suppress(OSError, ValueError):  # A missing or damaged entry is made anew.
        if entry and (cached := entry.read_bytes()):
            return onnx_network(cached, str(path), device)
        wants_onnx = wants_onnx and (entry is None or runtime == "onnx")  # An empty entry records a failure.

    from engine.bundle import load_bundle
    from engine.prediction.conversion import Converter, ExportError

    bundle = load_bundle(path, trust, described)
    if bundle.finds_objects and runtime != "onnx":
        from engine.prediction.object_network import object_network

        return object_network(bundle, device)
    converter = Converter(bundle)
    if not wants_onnx:
        return converter.pytorch(device)
    try:
        content = converter.onnx(patient=runtime == "onnx")
    except ExportError as error:
        if runtime == "onnx":
            raise
        log.info("Predicting with PyTorch, because %s.", error)
        content = b""
    if entry:
        with contextlib.suppress(OSError):  # A read-only home only costs time.
            _store(entry, content)
    return onnx_network(content, str(path), device) if content else converter.pytorch(device)


def _choose_device(device: str) -> str:
    if device == "cpu" or (device == "auto" and not has_cuda_driver()):
        return "cpu"
    import torch

    gpus = torch.cuda.device_count()
    if device == "auto" and not gpus:
        return "cpu"
    index = int(device.partition(":")[2] or int(os.environ.get("LOCAL_RANK", 0)) % max(gpus, 1))
    if index >= gpus:
        raise ValueError(f"the device is {device}, but torch sees {gpus} GPUs")
    return f"cuda:{index}"


def _cache_entry(digest: str) -> Path:
    key = hashlib.sha256(digest.encode())
    for library in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            key.update(metadata.version(library).encode())
    for pattern in _OUR_CODE:
        for source in sorted(Path(__file__).parents[2].glob(pattern)):
            key.update(source.read_bytes())
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "mansard", "exports", f"{key.hexdigest()}.onnx")


def _store(entry: Path, content: bytes) -> None:
    entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # A draft of its own, since ranks and other runs may be storing the same entry.
    with tempfile.NamedTemporaryFile(dir=entry.parent, delete=False) as draft:
        draft.write(content)
    os.replace(draft.name, entry)
    for old in sorted(entry.parent.iterdir(), key=os.path.getmtime)[:-CACHED_EXPORTS]:
        old.unlink()
