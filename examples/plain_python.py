"""Train any PyTorch network on a scene and outline another scene's buildings, with no config."""

import torch
from torch import nn
from torch.utils.data import DataLoader

import imagery
from callbacks import Progress
from engine import Trainer
from engine.tasks import SegmentationTask
from polygonizers import polygonize


def block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU())


def main(epochs: int = 4, samples: int = 400) -> None:
    torch.manual_seed(0)
    train = imagery.SceneDataset("town/train.tif", "town/buildings.gpkg", crop_size=64, samples_per_epoch=samples)
    val = imagery.SceneDataset("town/val.tif", "town/buildings.gpkg", crop_size=128)
    preprocessing = train.measure()  # The bands, their statistics and the pixel size.
    val.match(preprocessing, train)

    model = nn.Sequential(block(3, 16), block(16, 16), block(16, 16), nn.Conv2d(16, 1, 1))
    task = SegmentationTask(model, class_names=train.class_names, preprocessing=preprocessing)
    trainer = Trainer([Progress()], output_dir="runs/plain_python", max_epochs=epochs)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    trainer.fit(task, DataLoader(train, batch_size=8, shuffle=True), DataLoader(val, batch_size=4), optimizer=optimizer)

    # This scene is small enough to go through the network whole.
    scene = preprocessing.open("town/val.tif")
    [maps] = trainer.predict(task, DataLoader([{"image": scene.read()}]))
    found = polygonize(maps["seg"][0, 0].cpu().numpy(), transform=scene.transform, ground=scene.grid.pixel_size)
    with imagery.VectorWriter("runs/plain_python/val.gpkg", scene.crs, {"score": float}) as layer:
        layer.write(found.geometries, {"score": found.scores})
    print(f"Wrote {layer.count} buildings to {layer.path}")


if __name__ == "__main__":
    main()
