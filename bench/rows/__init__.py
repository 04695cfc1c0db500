"""The rows of the published tables, float32 on two threads unless they say otherwise. Each module has `TABLES`."""

import importlib
import pkgutil


def all_tables():
    tables = {}
    for module in pkgutil.iter_modules(__path__):
        for name, rows in importlib.import_module(f"{__name__}.{module.name}").TABLES.items():
            tables.setdefault(name, []).extend(rows)
    return tables
