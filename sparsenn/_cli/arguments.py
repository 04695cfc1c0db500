"""The values that the commands' arguments take."""

import argparse

from .._planning.spec import SPECS
from .._storage.sparse import Shape
from .console import UsageError

SHORT_NAMES = {"attention": "scaled_dot_product_attention"}
# The library's main ops lead every table, in this order. The others follow as they were registered.
_LEADING = ("max_pool", "avg_pool", "relu", "dropout", "softmax", "scaled_dot_product_attention")
DTYPES = ("float32", "float64")


def _words(text: str) -> list[str]:
    return text.translate(str.maketrans("()[],x×", "       ")).split()


def shape(text: str) -> Shape:
    if not _words(text) or not all(word.isdecimal() and int(word) > 0 for word in _words(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of positive integers, such as 32,64,56,56")
    return tuple(map(int, _words(text)))


def densities(text: str) -> list[float]:
    try:
        values = [float(word[:-1]) / 100 if word.endswith("%") else float(word) for word in _words(text)]
    except ValueError:
        values = []
    if not values or not all(0 <= value <= 1 for value in values):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of densities from 0 to 1, such as 0.01,5%")
    return values


def thread_count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def all_ops() -> list[str]:
    leading = [name for prefix in _LEADING for name in SPECS if name.startswith(prefix)]
    return list(dict.fromkeys([*leading, *SPECS]))


def add_ops(parser: argparse.ArgumentParser) -> None:
    names = ", ".join([*SPECS, *SHORT_NAMES])
    parser.add_argument("ops", nargs="*", metavar="OP", help=f"any of {names}, or a backward op; default: all")


def directions_by_op(words: list[str]) -> dict[str, set[str]]:
    """Each forward op's name, and the directions wanted of it. A forward name includes its backward."""
    selected: dict[str, set[str]] = {}
    for given in [word for each in words for word in each.split(",") if word] or all_ops():
        stem = given.removesuffix("_backward")
        if (name := SHORT_NAMES.get(stem, stem)) not in SPECS:
            raise UsageError(f"there is no op {given!r}; choose from {', '.join(SPECS)}")
        selected.setdefault(name, set()).update({"forward", "backward"} if stem == given else {"backward"})
    return selected
