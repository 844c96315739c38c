"""Mansard as a distribution: its top-level packages, and a wheel of them as they are installed."""

import base64
import hashlib
import zipfile
from importlib import metadata
from pathlib import Path

from engine import __version__

PACKAGES = "callbacks", "engine", "imagery", "losses", "models", "polygonizers"
ROOT = Path(__file__).parent.parent  # The checkout, or site-packages.


def source_files() -> list[Path]:
    patterns = "*.py", "*.pyi", "py.typed"
    return sorted(file for name in PACKAGES for pattern in patterns for file in (ROOT / name).rglob(pattern))


def write_wheel(folder: Path) -> Path:
    """Pack the running code again. An installed copy has no build files, and no package index holds Mansard."""
    info = f"mansard-{__version__}.dist-info"
    header = ["Metadata-Version: 2.1", "Name: mansard", f"Version: {__version__}", "License: Apache-2.0"]
    header += [f"Requires-Dist: {each}" for each in metadata.requires("mansard") or () if "extra ==" not in each]
    files = {file.relative_to(ROOT).as_posix(): file.read_bytes() for file in source_files()}
    files[f"{info}/METADATA"] = "\n".join([*header, ""]).encode()
    files[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nGenerator: mansard\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    path, record = folder / f"mansard-{__version__}-py3-none-any.whl", ""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, content in files.items():
            wheel.writestr(name, content)
            digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
            record += f"{name},sha256={digest},{len(content)}\n"
        wheel.writestr(f"{info}/RECORD", f"{record}{info}/RECORD,,\n")
    return path
