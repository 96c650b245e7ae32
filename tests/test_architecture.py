"""The layout is the one that docs/architecture.md gives."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_modules_import_only_from_the_rows_above():
    table = (ROOT / "docs" / "architecture.md").read_text().split("\n## ")[0]
    rows = [line.split("|")[1] for line in table.splitlines() if line.startswith("| `")]
    ranks = {name: k for k, name in enumerate(re.findall(r"`(\w+)", " ".join(rows)))}
    package = ROOT / "jempower"
    assert {path.stem for path in package.glob("[a-z]*")} - {"py"} == set(ranks)
    for file in package.rglob("[a-z]*.py"):
        own = file.relative_to(package).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("jempower"):
                for name in node.module.split(".")[1:2] or [x.name for x in node.names]:
                    assert ranks.get(name, 0) <= ranks[own], f"{file} imports {name}"
