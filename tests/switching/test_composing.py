import os
from pathlib import Path

import pytest

from engine import convert
from engine.config import Document
from engine.errors import ConfigError


@pytest.fixture
def compose(write):
    def compose(files, *overrides):
        for name, text in files.items():
            write(text, None, f"conf/{name}.yaml")
        return Document("conf/main.yaml", overrides).resolved()

    return compose


GROUPS = {
    "main": "defaults: [common, {net: small}, {optional site: nowhere}, {override hydra/job_logging: none}]\nn: 1",
    "common": "n: 0\nnet: {depth: 1, bands: [1, 2]}",
    "net/small": "# @package _group_\nwidth: 8\nbands: [3]",
    "net/wide": "defaults: [small]\nwidth: 64",
    "trial/big": "---\n# Mine.\n# @package _global_\ndefaults: [{override /net: wide}]\nn: 2",
    "hooks/two": "[a, b]",
    "hooks/none": "",
}
SMALL = {"depth": 1, "bands": [3], "width": 8}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], {"n": 1, "net": SMALL}),
        (["net=wide"], {"n": 1, "net": SMALL | {"width": 64}}),
        (["net.width=2", "net=wide"], {"n": 1, "net": SMALL | {"width": 2}}),
        (["+trial=big"], {"n": 2, "net": SMALL | {"width": 64}}),
        (["+trial=big", "net=small"], {"n": 2, "net": SMALL}),
        (["~net"], {"n": 1, "net": {"depth": 1, "bands": [1, 2]}}),
        (["~net.bands", "~n", "++net.depth=3"], {"net": {"depth": 3, "width": 8}}),
        (["+hooks=two", "~hooks.0"], {"n": 1, "net": SMALL, "hooks": ["b"]}),
        (["+hooks=none"], {"n": 1, "net": SMALL, "hooks": {}}),
        (["+net@spare.net=small"], {"n": 1, "net": SMALL, "spare": {"net": {"width": 8, "bands": [3]}}}),
        (["+a={b:1e-3,c:[x,EPSG:4326]}"], {"n": 1, "net": SMALL, "a": {"b": 0.001, "c": ["x", "EPSG:4326"]}}),
    ],
)
def test_groups_and_overrides(compose, overrides, expected):
    assert compose(GROUPS, *overrides) == expected


@pytest.mark.parametrize(("order", "winner"), [("[a]", "main"), ("[a, _self_]", "main"), ("[_self_, a.yaml]", "a")])
def test_the_later_file_wins(compose, order, winner):
    assert compose({"main": f"defaults: {order}\nx: main", "a": "x: a"}) == {"x": winner}


def test_one_file_in_two_places_and_a_header_from_windows(compose, write):
    write("", None, "conf/data/x.yaml")
    Path("conf/data/x.yaml").write_text("# @package deep.down\r\nv: 1\r\n", encoding="utf-8-sig")
    tree = compose({"main": "defaults: [{data@a: x}, data/x@b, data/x]"}, "b.v=2")
    assert tree == {"a": {"v": 1}, "b": {"v": 2}, "deep": {"down": {"v": 1}}}


DOUBLING = {f"f{n}": f"defaults: [f{n + 1}, f{n + 1}]" for n in range(20)} | {"f20": "", "main": "defaults: [f0]"}


@pytest.mark.parametrize(
    ("files", "override", "message"),
    [
        ({"main": "defaults: [a]", "a": "defaults: [main]"}, "x=1", "circle: .*main.yaml -> .*a.yaml -> .*main.yaml"),
        (GROUPS, "net=wid", "no conf/net/wid.yaml. Did you mean 'wide'"),
        (GROUPS | {"main": "defaults:\n- net: ???"}, "x=1", "net=NAME. There are: small, wide"),
        (GROUPS | {"main": "defaults: [{override net: wide}]"}, "x=1", "`override net` changes no line"),
        (GROUPS, "~net.with", "Can't remove net.with.*Did you mean 'width'"),
        ({"main": "defaults: a"}, "x=1", "must be a list"),
        ({"main": "defaults: [3]"}, "x=1", "a file's name or `group: option`"),
        ({"main": "mode: predikt"}, "x=1", "Did you mean 'predict'"),
        (DOUBLING, "x=1", "over 200 files"),
    ],
)
def test_mistakes_are_named(compose, files, override, message):
    with pytest.raises(ConfigError, match=message):
        compose(files, override)


def test_hydras_own_block_gives_the_folder(load):
    text = """
hydra:
  job: {name: roofs, chdir: false}
  run: {dir: 'out/${hydra.job.name}'}
  sweep: {subdir: '${hydra.job.num}'}
callbacks: [{_target_: a.B, here: '${hydra:runtime.cwd}', there: '${hydra:runtime.output_dir}/x'}]
"""
    config = load(text)
    assert config.output_dir == Path("out/roofs")
    assert config.callbacks == [{"_target_": "a.B", "here": os.getcwd(), "there": "out/roofs/x"}]


def test_hydras_key_names_stay_free_for_interpolation(load):
    config = load("mode: binary\ndefaults: {lr: 0.5}\nloss: {_target_: a.B, mode: '${mode}', k: '${defaults.lr}'}")
    assert config.loss == {"_target_": "a.B", "mode": "binary", "k": 0.5}


@pytest.mark.parametrize(
    "command",
    ["--config-dir conf --config-name a +mode=train seed=4", "seed=4 -cp conf -cn a.yaml", "conf/a.yaml seed=4"],
)
def test_the_config_is_named_as_hydra_takes_it(write, capsys, command):
    write(name="conf/a.yaml")
    assert convert.main(command.split()) == 0
    assert "\nseed: 4\n" in capsys.readouterr().out
