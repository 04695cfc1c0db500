"""Describes the public interface as plain data. Run on a release, it prints what `test_promises.py` then holds."""

import argparse
import importlib
import inspect
import json

from sparsenn._cli.main import _parser


def signatures(module_name):
    """Each public function's parameters, as [name, kind, default]."""
    module = importlib.import_module(module_name)
    return {
        name: [
            [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
            for each in inspect.signature(getattr(module, name)).parameters.values()
        ]
        for name in module.__all__
    }


def _flags(parser):
    return {
        spelling: {"nargs": action.nargs, "default": repr(action.default), "choices": sorted(action.choices or ())}
        for action in parser._actions
        for spelling in action.option_strings or [action.metavar]
    }


def command_line():
    parser = _parser()
    (commands,) = (action for action in parser._actions if isinstance(action, argparse._SubParsersAction))
    return {"sparsenn": _flags(parser)} | {name: _flags(command) for name, command in commands.choices.items()}


if __name__ == "__main__":
    modules = {name: signatures(name) for name in ("sparsenn", "sparsenn.torch")}
    print(json.dumps({"signatures": modules, "command line": command_line()}))
