"""Launches attention for a frozen model's step, with the routines that it needs and no others."""

from sparsenn_kernels.attention import in_model, modifier, moves, products, readers, sums, tile
from sparsenn_kernels.attention.in_model import Masks, Routines, Sizes, Stack, Tokens
from sparsenn_kernels.attention.masks import exclude, find_keys
from sparsenn_kernels.attention.problem import BLOCK, Steps
from sparsenn_kernels.routines import Routine

from ..._storage.operands import FLOAT32
from ..products.panels import ceil_divide, lanes_for
from ..products.workers import Workers
from .routes import has_few_queries

_SECONDS_PER_PRODUCT = 2e-11
_KEY_READING_QUERIES = 6  # reading a key from memory takes about as long as multiplying it by so many queries


def _routines(sizes: Sizes, *, has_mask: bool) -> Routines:
    def address(routine: Routine, is_needed: bool = True) -> int:
        return routine.address(compute=FLOAT32) if is_needed else 0

    is_tiled = not has_few_queries(sizes.queries, sizes.width + sizes.value_width)
    is_restricted = has_mask or sizes.is_causal
    steps = Steps(
        score=address(tile.score_tile, is_tiled),
        find=address(find_keys, is_restricted),
        exclude=address(exclude, is_restricted and is_tiled),
        modify=address(modifier.modify, has_mask),
        multiply=address(products.multiply),
        add_if_not_finite=address(products.add_if_not_finite, is_restricted),
        turn=address(moves.turn, is_tiled),
        merge=address(sums.merge_rows),
    )
    return Routines(
        attend=address(in_model.attend_block if is_tiled else in_model.attend_few),
        pack_rows=moves.pack_rows.address(compute=FLOAT32, stored=FLOAT32),
        read_bias=readers.read_bias.address(compute=FLOAT32, stored=FLOAT32) if has_mask else 0,
        steps=steps,
    )


def launch_attention(stacks: tuple[Stack, ...], masks: Masks, tokens: Tokens, sizes: Sizes, samples: int) -> None:
    """Attend in float32. `stacks` are the query, the key, the value and the result, and all have contiguous rows."""
    heads = samples * sizes.heads
    pairs = (sizes.queries + _KEY_READING_QUERIES) * (sizes.keys + lanes_for(FLOAT32))
    seconds = heads * pairs * (sizes.width + sizes.value_width) * _SECONDS_PER_PRODUCT
    jobs = heads * ceil_divide(sizes.queries, BLOCK)
    workers = Workers(in_model.attend_in_model, jobs, seconds, *in_model.workspaces(sizes, masks, FLOAT32))
    has_mask = masks.has_allowed or masks.has_bias or masks.has_addend
    workers(stacks, masks, tokens, sizes, _routines(sizes, has_mask=has_mask))
