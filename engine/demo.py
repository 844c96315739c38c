"""Generate a small town, train on it, and map it: `mansard demo`. Nothing is downloaded."""

import argparse
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from engine.cli import command

CONFIG = """\
# Written by `mansard demo`. For your own buildings, change `images` and `labels`, and use a pretrained encoder.
output_dir: run
model:
  _target_: models.FrameFieldModel
  segmentation_model:
    _target_: segmentation_models_pytorch.Unet
    encoder_name: tu-resnet18
    encoder_weights: null
    encoder_depth: 3
    decoder_channels: [48, 24, 16]
train_dataset:
  _target_: imagery.SceneDataset
  images: town/train.tif
  labels: town/buildings.gpkg
  crop_size: 64
  samples_per_epoch: 800
  gpu_augmentation_list:
    - {_target_: kornia.augmentation.RandomHorizontalFlip, p: 0.5}
    - {_target_: kornia.augmentation.RandomVerticalFlip, p: 0.5}
val_dataset:
  _target_: imagery.SceneDataset
  images: town/val.tif
  labels: town/buildings.gpkg
  crop_size: 128
optimizer: {_target_: torch.optim.AdamW, lr: 1e-3}
scheduler_list:
  - scheduler: {_target_: torch.optim.lr_scheduler.OneCycleLR, max_lr: 8e-3, pct_start: 0.1}
hyperparameters: {batch_size: 8}
trainer: {max_epochs: 8, gradient_clip_val: 1.0, compile: false}
"""


@command
def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("mansard demo", description="Generate a small town, train on it, and map it.")
    parser.add_argument("-o", "--output", type=Path, default=Path("runs/demo"), help="default: %(default)s")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="changes to the demo's config")
    arguments = parser.parse_args(argv)

    import imagery

    folder: Path = arguments.output
    _start_afresh(folder)
    print(f"Generating a town in {folder / 'town'}.", flush=True)
    town = imagery.write_town(folder / "town")
    torchrun = "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    for step in (
        (*torchrun, "-m", "engine.train", "demo.yaml", *arguments.overrides),
        ("engine.predict", "run/checkpoints/best.ckpt", "town/val.tif", "--output", "map"),
        ("engine.evaluate", "town/buildings.gpkg", "map/val.gpkg", "--grid", "town/val.tif"),
    ):
        print(f"\n$ python -m {shlex.join(step)}", flush=True)
        if status := subprocess.run([sys.executable, "-m", *step], cwd=folder).returncode:
            return status
    draw_outlines(town.val, folder / "map/val.gpkg", folder / "outlines.png")
    print(f"\nThe results are in {folder}:")
    print("  outlines.png   the buildings found, over an image that the network never saw")
    print("  map/           the map (val.tif) and the polygons (val.gpkg)")
    print("  run/           checkpoints, metrics.csv and TensorBoard's logs")
    print("  demo.yaml      the config, to adapt to your own data")
    return 0


def _start_afresh(folder: Path) -> None:
    """Clear an earlier demo's results away, and nothing else."""
    config = folder / "demo.yaml"
    if config.exists() and config.read_text("utf-8") == CONFIG:
        for name in "run", "map":
            shutil.rmtree(folder / name, ignore_errors=True)
    elif folder.exists() and any(folder.iterdir()):
        raise ValueError(f"{folder} holds files that the demo didn't write, or has changed. Choose another --output.")
    folder.mkdir(parents=True, exist_ok=True)
    config.write_text(CONFIG, "utf-8")


def draw_outlines(image: Path, polygons: Path, output: Path, zoom: int = 2) -> None:
    import numpy as np
    import shapely
    from PIL import Image, ImageDraw

    import imagery

    raster = imagery.open_raster(image)
    picture = Image.fromarray(np.dstack(np.nan_to_num(raster.read()[:3])).astype(np.uint8))
    picture = picture.resize((raster.width * zoom, raster.height * zoom), Image.Resampling.BICUBIC)
    pen, to_pixels = ImageDraw.Draw(picture), np.reshape(~raster.transform, (3, 3))[:2] * zoom
    for ring in shapely.get_rings(imagery.read_vectors(polygons, raster.crs).polygons):
        corners = shapely.get_coordinates(ring) @ to_pixels[:, :2].T + to_pixels[:, 2]
        pen.line(corners.ravel().tolist(), fill="yellow", width=2)
        for corner in corners.tolist():
            pen.circle(corner, 2.5, fill="red")
    picture.save(output)


if __name__ == "__main__":
    raise SystemExit(main())
