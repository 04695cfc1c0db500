"""The dispatcher's memory. Pricing takes as long as a small op, so a choice is kept with the densities that led to it.

Routes are known here by their positions. A key leads either to the chosen route, or to a route whose density
extends the key.
"""

from collections.abc import Callable, Hashable

from ._costs import costs_in_use

_MOST_REMEMBERED = 8192


def recall(likeness: Hashable, density_of: Callable[[int], float]) -> int | None:
    remembered, key = costs_in_use().choices, likeness
    while (step := remembered.get(key)) is not None:
        route, is_chosen = step
        if is_chosen:
            return route
        key = (key, route, density_of(route))
    return None


def remember(likeness: Hashable, densities: dict[int, float], chosen: int) -> None:
    remembered, key = costs_in_use().choices, likeness
    if len(remembered) >= _MOST_REMEMBERED:
        remembered.clear()
    for route, density in densities.items():
        remembered[key] = (route, False)
        key = (key, route, density)
    remembered[key] = (chosen, True)
