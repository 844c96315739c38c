from pathlib import Path

import imagery
from engine import cli
from engine.config import load_config


def test_init_reads_a_table_and_writes_no_password(db, town, folder, monkeypatch, capsys):
    address = db.load("houses", imagery.read_vectors(town.buildings).polygons, 32631)
    assert cli.main(["init", str(town.train), address]) == 0
    written = Path("buildings.yaml").read_text() + "".join(capsys.readouterr())
    assert "hunter" not in written and "$MANSARD_SECRET_1" in written
    monkeypatch.setenv("MANSARD_SECRET_1", address)
    assert load_config("buildings.yaml").train_dataset.target["labels"] == address
