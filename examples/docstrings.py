"""Search the standard library's docstrings with a question.

python -m examples.docstrings "how do I copy a folder?"
"""

import ast
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from datasets.minilm import MiniLM
from hashindex import Index

QUESTIONS = [
    "How do I delete a folder and everything in it?",
    "Pick a random item from a list",
    "Run another program and capture what it prints",
]
SKIPPED = {"site-packages", "test", "tests", "idlelib", "lib2to3", "turtledemo", "encodings"}


def documented(node: ast.AST, name: str) -> Iterator[str]:
    """A line for each public, documented thing: its name and its docstring's first paragraph."""
    if text := ast.get_docstring(node):
        summary = " ".join(text.split("\n\n")[0].split())
        yield f"{name}: {summary[:200]}"
    for child in node.body:
        if isinstance(child, ast.FunctionDef | ast.ClassDef) and not child.name.startswith("_"):
            yield from documented(child, f"{name}.{child.name}")


def docstrings() -> list[str]:
    root, lines = Path(sysconfig.get_path("stdlib")), set()
    for path in root.rglob("*.py"):
        parts = path.relative_to(root).with_suffix("").parts
        if not SKIPPED & set(parts):
            module = ".".join(parts).removesuffix(".__init__")
            lines.update(documented(ast.parse(path.read_bytes()), module))
    return sorted(lines)


def main() -> None:
    model = MiniLM()
    path = platformdirs.user_cache_path("hashindex") / "docstrings.hix"
    if not path.exists():
        lines = docstrings()
        print(f"Embedding and indexing {len(lines):,} docstrings, once")
        Index.build(model.embed(lines), "cosine", ids=lines, path=path, progress=None)
    index, questions = Index.open(path), sys.argv[1:] or QUESTIONS
    for question, vector in zip(questions, model.embed(questions), strict=True):
        found = index.search(vector, k=5, recall=0.99)
        print(f"\n{question}")
        for line, score in zip(found.ids, found.scores, strict=True):
            print(f"  {score:.2f}  {line[:110]}")


if __name__ == "__main__":
    main()
