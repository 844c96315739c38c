"""Each fenced block of the manual is checked against the real thing, and the first walk-through is run."""

import argparse
import ast
import builtins
import configparser
import inspect
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

import imagery
from engine import cli
from engine.config import Run, load_config, yaml_file
from engine.package import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md")])
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
SCENES = {"_target_": "imagery.SceneDataset", "images": "scenes", "labels": "labels.gpkg"}
LEAST_CONFIG = {"model": {"_target_": "torch.nn.Identity"}, "train_dataset": SCENES}


def blocks(*languages, pages=PAGES):
    return [
        pytest.param(inspect.cleandoc(f"\n{found[3]}"), id=f"{page.name}:{text.count(chr(10), 0, found.start()) + 1}")
        for page in pages
        for text in [page.read_text("utf-8")]
        for found in FENCE.finditer(text)
        if found[2] in languages
    ]


def commands(block):
    """The words of each command, without redirections."""
    lexers = [shlex.shlex(line, posix=True, punctuation_chars=True) for line in block.replace("\\\n", "").splitlines()]
    for lexer in lexers:
        lexer.whitespace_split = True
        for command in re.split(r"\0(?:&&|\||;)\0", "\0".join(lexer)):
            if words := re.sub(r"\0>+\0[^\0]*", "", command):
                yield words.split("\0")


class Parsed(BaseException):
    """Stops a command once it has read its arguments."""


@pytest.fixture
def parse(monkeypatch):
    def stopping(real):
        def method(parser, *arguments):
            raise Parsed(real(parser, *arguments))

        return method

    def run(words):
        with monkeypatch.context() as patch, pytest.raises(Parsed) as stopped:
            for name in "parse_args", "parse_intermixed_args":
                patch.setattr(argparse.ArgumentParser, name, stopping(getattr(argparse.ArgumentParser, name)))
            cli.main(words)
        return stopped.value.args[0]

    return run


@pytest.mark.parametrize("block", blocks("sh", "bash"))
def test_commands_parse(block, parse, folder):
    subprocess.run(["bash", "-n"], input=block, text=True, check=True)
    for words in commands(re.sub(r"\[(--\w+|key=value \.\.\.)\]", "", block)):
        while words and (words[0] == "srun" or re.match(r"[A-Z_]+=", words[0])):
            words = words[1:]
        program = words[0].removeprefix(".venv/bin/") if words else ""
        if program == "torchrun":
            from torch.distributed.run import parse_args

            launch = parse_args(words[1:])
            program, words = "python", ["python", "-m" * launch.module, launch.training_script]
            words += launch.training_script_args
        if program == "python" and words[1] == "-m" and words[2].startswith("engine."):
            program, words = "mansard", ["mansard", words[2].removeprefix("engine."), *words[3:]]
        if program == "mansard" and not words[1].startswith("--"):
            overrides = getattr(parse(words[1:]), "overrides", [])
            Path("cfg.yaml").write_text(yaml.safe_dump(LEAST_CONFIG))
            load_config("cfg.yaml", [each for each in overrides if each.startswith(("trainer.", "hyperparameters."))])
        elif program == "make":
            subprocess.run([*words, "--dry-run"], cwd=ROOT, check=True, capture_output=True)
        elif program == "pip":
            (setup := configparser.ConfigParser()).read(ROOT / "setup.cfg")
            extras = re.findall(r"\w+", "".join(re.findall(r" \.(\[.*?\])", " ".join(words))))
            assert set(extras) <= set(setup["options.extras_require"])
        for word in words:
            assert not re.match(r"(configs|examples|scripts|\.ci)/", word) or (ROOT / word).exists()


def test_nothing_tells_pip_to_look_for_mansard_on_an_index():
    sources = [*PAGES, *(file for name in cli.PACKAGES for file in (ROOT / name).rglob("*.py"))]
    assert not [file for file in sources if re.search(r"pip install\W+mansard(?!\S* @|-)", file.read_text("utf-8"))]


@pytest.mark.parametrize("block", blocks("yaml"))
def test_configs_fit_the_schema_and_their_targets(block, folder, monkeypatch):
    for code in blocks("python"):
        if named := re.match(r"# (\w+\.py)", code.values[0]):
            Path(named[1]).write_text(code.values[0])
    monkeypatch.syspath_prepend(ROOT / "examples")
    for variable in re.findall(r"\$\{oc\.env:(\w+)\}", block):
        monkeypatch.setenv(variable, "something")
    if block.startswith("classes:") and "dataset" not in block:  # A line for each way to write them.
        for line in block.splitlines():
            assert imagery.SceneDataset(imagery.Source("a.tif"), "a.gpkg", **yaml_file.parse(line, "")).crop_size
        return
    tree = LEAST_CONFIG | yaml_file.parse(block, "the block")
    tree |= {
        key: SCENES | tree[key] for key in ("train_dataset", "val_dataset") if "_target_" not in tree.get(key, SCENES)
    }
    Path("cfg.yaml").write_text(yaml.safe_dump(tree))
    assert Run(load_config("cfg.yaml")).handlers


@pytest.mark.parametrize("block", blocks("python"))
def test_python_runs_or_at_least_fits_the_signatures(block, folder):
    tree, scope = ast.parse(block), {"__name__": "manual"}
    imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    exec(compile(ast.Module(imports, []), "manual", "exec"), scope)
    nodes = list(ast.walk(tree))
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        name = ast.unparse(call.func)
        if re.fullmatch(r"[\w.]+", name) and name.split(".")[0] in scope:
            target = eval(name, scope)
            if getattr(target, "__module__", "").split(".")[0] in cli.PACKAGES:
                inspect.signature(target).bind(*call.args, **{each.arg: each for each in call.keywords})

    # A block runs if it needs none of the reader's own files or variables.
    names = [node for node in nodes if isinstance(node, ast.Name)]
    known = {*scope, *dir(builtins), *(name.id for name in names if isinstance(name.ctx, ast.Store))}
    known |= {node.arg for node in nodes if isinstance(node, ast.arg)} | {getattr(node, "name", "") for node in nodes}
    if {name.id for name in names} <= known and not re.search(r"""\.\w+/?["']|://""", block):
        exec(compile(tree, "manual", "exec"), scope)


def test_no_block_escapes_under_another_name():
    assert not [each.id for each in blocks("shell", "console", "yml", "py")]


def test_the_walk_through_ends_in_a_scored_geopackage(folder, town, capsys):
    Path("scenes").mkdir()
    for source, target in (town.train, "scenes/a.tif"), (town.val, "new.tif"), (town.buildings, "buildings.gpkg"):
        shutil.copy(source, target)
    network = "{encoder_name: tu-test_resnet, encoder_weights: null, encoder_depth: 3, decoder_channels: [8, 8, 8]}"
    quickly = {"train": ["trainer.max_steps=2", f"model.segmentation_model={network}"], "predict": ["--runtime=torch"]}
    mapping, scoring, *_ = (each.values[0] for each in blocks("sh", pages=[ROOT / "docs/workflows.md"]))
    for _, name, *words in commands(f"{mapping}\n{scoring}"):
        assert cli.main([name, *words, *quickly.get(name, [])]) == 0
    said = capsys.readouterr().out
    assert all(line in said for line in mapping.splitlines()[1:]), "init prints the very commands of the manual"
    assert imagery.read_vectors("maps/buildings/a.gpkg").crs == imagery.open_raster(town.train).crs
    assert "quality" in said
