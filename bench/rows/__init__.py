"""The rows of the published tables, float32 on two threads unless they say otherwise.

Each module has `TABLES`, lists of rows by the table's name, and may have `CAPTIONS` for them. The caption of a table
that is named after a module is by default that module's docstring.
"""

import importlib
import pkgutil

MODEL_TABLES = ("onnx", "frozen", "int16 generation", "pretrained", "models", "points", "graphs")
_FIRST = (*MODEL_TABLES, "convolution", "linear", "ops", "layers", "small calls")


def _modules():
    """`ops` first, so that its rows lead the tables that it shares."""
    names = sorted((module.name for module in pkgutil.iter_modules(__path__)), key=lambda name: name != "ops")
    return {name: importlib.import_module(f"{__name__}.{name}") for name in names}


def all_tables():
    """In the order of publication. A row about call overhead is a small call, whichever table declares it."""
    tables = {name: [] for name in _FIRST}
    for module in _modules().values():
        for name, rows in module.TABLES.items():
            for row in rows:
                tables.setdefault("small calls" if row.name.endswith("call overhead") else name, []).append(row)
    return {name: rows for name, rows in tables.items() if rows}


def all_captions():
    captions = {}
    for name, module in _modules().items():
        own = {name: module.__doc__.strip()} if name in module.TABLES and name != "ops" else {}
        for table, caption in (own | getattr(module, "CAPTIONS", {})).items():
            captions.setdefault(table, []).append(caption)
    return {table: " ".join(parts) for table, parts in captions.items()}
