from datetime import timedelta

import pytest
import yaml

from engine import Settings, secrets
from engine.config import load_config
from engine.errors import ConfigError

BASE = "model: {_target_: torch.nn.Identity}\ntrain_dataset: {_target_: a.B}\n"


@pytest.fixture
def load(tmp_path):
    def load(text="", *overrides, encoding="utf-8"):
        (tmp_path / "cfg.yaml").write_bytes((BASE + text).encode(encoding))
        return load_config(tmp_path / "cfg.yaml", overrides)

    return load


def test_numbers_and_times_read_as_people_mean_them(load):
    text = "optimizer: {_target_: a.B, lr: 1e-4, n: 010, day: 2024-01-05, name: 2024_01}\ntrainer: {max_time: 12:00:00}"
    config = load(text, "optimizer.eps=1E-8", "+optimizer.betas=[.9, 1_000]")
    assert list(config.optimizer.values())[1:] == [1e-4, 10, "2024-01-05", "2024_01", 1e-8, [0.9, 1000]]
    assert (config.trainer.max_time, config.trainer.max_epochs) == (timedelta(hours=12), None)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(load, encoding):
    assert load("output_dir: forêt\r\ncallbacks:\r\n", encoding=encoding).output_dir.name == "forêt"


def test_overrides_reach_lists_and_interpolations_but_not_an_aliass_twin(load):
    text = "n: 2\nseed: ${n}\ncallbacks: [&a {_target_: a.B, x: 1}, *a]\nhyperparameters: {epochs: 3}\n"
    config = load(text, "n=5", "callbacks.1.x=2", "trainer.max_epochs=${hyperparameters.epochs}")
    assert (config.seed, [each["x"] for each in config.callbacks], config.trainer.max_epochs) == (5, [1, 2], 3)


def test_the_peers_spelling_of_the_trainer(load):
    config = load(
        "pl_trainer: {max_epochs: 9, gpus: 0, precision: 16-mixed, default_root_dir: x}", "trainer.max_steps=2"
    )
    trainer = config.trainer
    assert (trainer.max_epochs, trainer.max_steps, trainer.accelerator, trainer.precision) == (9, 2, "cpu", "16")
    assert config.output_dir.name == "x"


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(25))
DOUBLING = "a0: x\n" + "".join(f"a{n + 1}: ${{a{n}}}${{a{n}}}\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trainer: {max_epoch: 3}", r"trainer\.max_epoch: unknown key\. Did you mean 'max_epochs'"),
        ("optimiser: {}", "optimiser: unknown key. Did you mean 'optimizer'"),
        ("val_dataset: {_target_: a.B, data_loader: {workers: 1}}", r"val_dataset\.data_loader\.workers.*num_workers"),
        ("test_dataset: {_target_: a.B, data_loader: {shufle: 1}}", r"test_dataset\.data_loader\.shufle.*shuffle"),
        ("scheduler_list: [{scheduler: {_target_: a.B}, interval: batch}]", r"scheduler_list\.0\.interval.*'batch'"),
        ("callbacks: [{target: a.B}]", r"callbacks\.0: it needs a `_target_`"),
        ("hyperparameters: {batch_size: 0}", r"hyperparameters\.batch_size: .*greater than 0"),
        ("trainer: {precision: 8}", r"trainer\.precision"),
        ("trainer: {max_time: soon}", r"trainer\.max_time: 'soon' is no duration"),
        ("seed: 1\nseed: 2", "line 4: the key 'seed' is given twice, first on line 3"),
        ("classes:\n  10: a\n  010: b", "line 5: the key '10' is given twice"),
        ("seed: ${sed}", "seed: .*'sed' not found.*Did you mean 'seed'"),
        ("seed: ${oc.env:NOT_SET_ANYWHERE}", "seed: .*NOT_SET_ANYWHERE"),
        ("a: ${b}\nb: ${a}", "in a circle"),
        ("seed:\xa01\ntask: x", "Line 3 has a non-breaking space"),
        ("trainer:\n\tmax_epochs: 1", "line 4: .*spaces, not tabs"),
        ('output_dir: "C:\\Users\\me"', "line 3: .*Windows path"),
        ("seed: !!python/object/apply:os.getcwd []", "line 3"),
        pytest.param("a: " + "[" * 5000, "nested over 32 deep", id="deep"),
        pytest.param("a: &a [*a]", "nested over 32 deep", id="recursive"),
        pytest.param(ALIASES, "over 20000 values", id="aliases"),
        pytest.param(DOUBLING, "expand to over 20000 values", id="doubling"),
        pytest.param("#" * 300_000, "larger than 256 KB", id="large"),
    ],
)
def test_mistakes_are_named(load, text, message):
    with pytest.raises(ConfigError, match=message):
        load(text)


def test_the_stored_config_has_no_secret_and_loads_again(load, monkeypatch, tmp_path):
    monkeypatch.setenv("ODDLY_NAMED", "from-environment")
    monkeypatch.setenv("DATA", str(tmp_path))
    text = """
root: ${oc.env:DATA}
logger:
  _target_: a.B
  folder: ${root}/x
  uri: https://me:in-url@localhost/?X-Amz-Signature=in-query&page=2
  header: Bearer ${oc.env:ODDLY_NAMED}
  password: 12345
  image_key: photo
"""
    config = load(text)
    assert config.logger[0]["header"] == "Bearer from-environment"
    assert config.stored["logger"] == {
        "_target_": "a.B",
        "folder": f"{tmp_path}/x",
        "uri": "https://me:***@localhost/?X-Amz-Signature=***&page=2",
        "header": "Bearer ${oc.env:ODDLY_NAMED}",
        "password": "***",
        "image_key": "photo",
    }
    (tmp_path / "again.yaml").write_text(yaml.safe_dump(config.stored))
    assert load_config(tmp_path / "again.yaml").stored == config.stored


@pytest.mark.parametrize(
    "text",
    ["PG:password=s3 host=db", "host=db password = 's3 s3'", "postgresql://bob:s3/s3@db", "https://s3@localhost"],
)
def test_connection_strings_lose_their_secret(text):
    assert "s3" not in secrets.redact(text)


def test_harmless_values_are_stored_as_they_are(load, monkeypatch):
    monkeypatch.setenv("CACHE_KEY", "resnet")
    monkeypatch.setenv("EXPERIMENT", "resnet")
    block = {"_target_": "a.B", "name": "tu_resnet", "class_token": 1, "url": "abfss://box@account/a"}
    stored = load(yaml.safe_dump({"loss": block}) + "output_dir: runs/${oc.env:EXPERIMENT}").stored
    assert (stored["loss"], stored["output_dir"]) == (block, "runs/${oc.env:EXPERIMENT}")


@pytest.mark.parametrize(("text", "epochs"), [("max_epochs: ", 10), ("max_steps: -1", 10), ("max_epochs: -1", None)])
def test_only_minus_one_epochs_is_endless(load, text, epochs):
    assert Settings(**load(f"trainer:\n  {text}").trainer.settings()).max_epochs == epochs
