"""Check that the codes which the source raises are exactly those of results/schema/codes.py. Part of `make lint`."""

import ast
import sys
from fnmatch import fnmatchcase
from pathlib import Path

from roofcal.results.schema.codes import CAUSE_MEANINGS, WARNING_MEANINGS

ROOT = Path(__file__).resolve().parent.parent
FOLDERS = ("harness", "kernels", "loadgen", "calibration", "results")


def literals(node):
    """The codes that an expression can give. An f-string gives a pattern, such as health_*."""
    match node:
        case ast.Constant(value=str(code)):
            yield code
        case ast.JoinedStr(values=parts):
            yield "".join(part.value if isinstance(part, ast.Constant) else "*" for part in parts)
        case ast.IfExp(body=one, orelse=other):
            yield from (*literals(one), *literals(other))
        case ast.Tuple(elts=[first, *_]):
            yield from literals(first)
        case ast.List(elts=rows):
            yield from (code for row in rows for code in literals(row))


def raised(source):
    """Yield (table, code) for each code in a module. The table is None where a helper or a variable hides it."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=args, keywords=keywords):
                if name in ("Notice", "Cause", "_Finding", "_warn", "_notices"):
                    table = "CAUSES" if name in ("Cause", "_Finding") else "WARNINGS"
                    given = [*args[:1], *(keyword.value for keyword in keywords if keyword.arg == "code")]
                    yield from ((table, code) for value in given for code in literals(value))
            case ast.Assign(targets=[ast.Name(id="code") | ast.Tuple(elts=[ast.Name(id="code"), *_])], value=value):
                yield from ((None, code) for code in literals(value))


def problems(sources, tables):
    """Yield a line for each code that is raised and not declared, or declared and not raised."""
    unused = {(table, code) for table, codes in tables.items() for code in codes}
    declared = set(unused)
    for path, source in sources.items():
        for table, pattern in raised(source):
            matches = {(name, code) for name, code in declared if table in (None, name) and fnmatchcase(code, pattern)}
            unused -= matches
            if not matches:
                yield f"{path} raises {pattern}: add it to {table or 'a table'} in results/schema/codes.py"
    for table, code in sorted(unused):
        yield f"results/schema/codes.py lists {code} in {table}, but nothing raises it"


if __name__ == "__main__":
    texts = {path.relative_to(ROOT): path.read_text() for name in FOLDERS for path in (ROOT / name).rglob("*.py")}
    texts = {path: text for path, text in texts.items() if "Notice" in text or "Cause" in text}
    sys.exit("\n".join(problems(texts, {"WARNINGS": WARNING_MEANINGS, "CAUSES": CAUSE_MEANINGS})) or 0)
