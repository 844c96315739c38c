"""Install Mansard as a stranger would, and run it from another folder: `python scripts/check_install.py [SOURCE]`.

SOURCE is what pip is given, such as git+file:///path/to/clone. By default it is a wheel built from this checkout.
To save a download of gigabytes, the new environment links to this one's copies of Mansard's requirements. It has
nothing else: no extra, no development tool, and no path to the checkout.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from engine import __version__
from engine.package import PACKAGES, ROOT, source_files

EXTRAS = "albumentations", "mlflow", "psycopg", "transformers"
SHORT = "trainer.max_steps=2", "trainer.limit_val_batches=1", "model.segmentation_model.encoder_name=tu-test_resnet"
IMPORT_ALL = f"""
import importlib.util, sys
assert not any(map(importlib.util.find_spec, {EXTRAS}))
for name in {PACKAGES}:
    package = importlib.import_module(name)
    assert package.__file__.startswith(sys.prefix), package.__file__
    for public in package.__all__:
        getattr(package, public)
"""


def run(*command: object, **options: object) -> None:
    subprocess.run(list(map(str, command)), check=True, **options)


def build_wheel(scratch: Path) -> Path:
    """From a copy, since setuptools would reuse whatever an earlier build left in the checkout."""
    leftovers = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "runs")
    copy = shutil.copytree(ROOT, scratch / "source", ignore=leftovers)
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation", "-w", scratch, copy)
    return scratch / f"mansard-{__version__}-py3-none-any.whl"


def link_requirements(site: Path) -> None:
    waiting, seen = [Requirement("mansard")], set()
    while waiting:
        wanted = waiting.pop()
        distribution = metadata.distribution(wanted.name)
        for requirement in set(map(Requirement, distribution.requires or ())) - seen:
            if not requirement.marker or any(requirement.marker.evaluate({"extra": e}) for e in {"", *wanted.extras}):
                seen.add(requirement)
                waiting.append(requirement)
        if wanted.name != "mansard":
            listed = (distribution.read_text("RECORD") or "").splitlines()
            for name in {line.split(",")[0].split("/")[0] for line in listed} - {"..", "__pycache__"}:
                if not (site / name).exists():
                    (site / name).symlink_to(distribution.locate_file(name))


def check_files(site: Path) -> None:
    wanted = {file.relative_to(ROOT) for file in source_files()} | {Path(name, "py.typed") for name in PACKAGES}
    missing = sorted(str(file) for file in wanted if not (site / file).is_file())
    missing += [] if any(site.glob("mansard-*.dist-info/**/LICENSE")) else ["LICENSE"]
    if missing:
        raise SystemExit(f"The install lacks {', '.join(missing)}")


def main(scratch: Path) -> None:
    source = sys.argv[1] if sys.argv[1:] else build_wheel(scratch)
    environment, work = scratch / "venv", scratch / "work"
    venv.create(environment, symlinks=True)
    python, site = environment / "bin/python", Path(sysconfig.get_path("purelib", "venv", {"base": environment}))
    link_requirements(site)
    run(sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-deps", "--no-compile", source)
    check_files(site)

    # Files in the place of the cache folders make them unwritable, for root too.
    for name in PACKAGES:
        (site / name / "__pycache__").touch()
    # Unoptimised loops compile sooner.
    variables = os.environ | {"XDG_CACHE_HOME": os.devnull, "PYTHONPATH": "", "NUMBA_OPT": "0"}
    work.mkdir()
    run(python, "-c", IMPORT_ALL, cwd=work, env=variables)
    # The demo trains with `torchrun -m engine.train`, predicts, polygonizes and evaluates.
    run(environment / "bin/mansard", "demo", *SHORT, cwd=work, env=variables)
    print(f"Mansard {__version__} runs from a read-only install outside the checkout, with no extras.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
