"""MkDocs hooks for the manual."""

import ast
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent
PUBLISHED = "*.md", "LICENSE", "docs/*.*", "configs/*.yaml", "examples/*.*"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Lay the site out like the repository, so that the README is its index and every link works in both."""
    of_the_theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = [str(path.relative_to(ROOT)) for pattern in PUBLISHED for path in sorted(ROOT.glob(pattern))]
    ours = [File(path, str(ROOT), config.site_dir, config.use_directory_urls) for path in paths]
    return Files([*of_the_theme, *ours])


def on_page_markdown(markdown: str, **_: object) -> str:
    """`::: package.*` stands for all that the package exports, which mkdocstrings can't tell of a lazy one."""
    return re.sub(r"^::: ([\w.]+)\.\*$", lambda line: "\n\n".join(_entries(line[1])), markdown, flags=re.MULTILINE)


def _entries(package: str) -> list[str]:
    listing = max(ROOT.joinpath(*package.split(".")).glob("__init__.py*"))  # The stub, if there is one.
    imports = [node for node in ast.walk(ast.parse(listing.read_bytes())) if isinstance(node, ast.ImportFrom)]
    return sorted(f"::: {package}.{alias.name}" for node in imports if node.level for alias in node.names)
