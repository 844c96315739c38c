from PIL import Image

from engine import cli


def test_the_demo_trains_under_torchrun_and_maps_the_town(folder, summary):
    assert cli.main(["demo", "trainer.max_steps=2", "trainer.limit_val_batches=1"]) == 0
    assert summary("runs/demo/run")["step"] == 2
    with Image.open("runs/demo/outlines.png") as picture:
        assert picture.width > 1000


def test_the_demo_leaves_a_users_folder_alone(folder, capsys):
    (folder / "mine/run").mkdir(parents=True)
    assert cli.main(["demo", "--output", "mine"]) == 2
    assert "Choose another --output" in capsys.readouterr().err
    assert (folder / "mine/run").exists()
