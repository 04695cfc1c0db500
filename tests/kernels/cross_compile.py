"""Prints the assembly of the product engine's microkernel for another CPU: `python cross_compile.py CPU DTYPE...`.

Its vector width and its tuning are fixed when a process first compiles, so each CPU needs a process of its own.
"""

import sys
from contextlib import ExitStack
from unittest import mock

import numpy as np
from llvmlite import binding

from sparsenn_kernels.lang import numba_private, target
from sparsenn_kernels.products import lists
from sparsenn_kernels.runtime import code, machine_code
from sparsenn_kernels.targets import tuning

X86 = "x86_64-unknown-linux-gnu"
CPUS = {  # the triple, and the features that we read
    "znver3": (X86, "+avx,+avx2"),
    "alderlake": (X86, "+avx,+avx2,+avxvnni"),
    "skylake-avx512": (X86, "+avx512f"),
    "icelake-server": (X86, "+avx512f,+avx512vnni"),
    "znver4": (X86, "+avx512f,+avx512vnni"),
    "neoverse-n1": ("aarch64-unknown-linux-gnu", "+neon"),
}


def microkernel_assembly(cpu, dtypes):
    """Return the assembly of the full register tile, for each type of cell. int32 cells are pairs of int16s."""
    triple, features = CPUS[cpu]
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(cpu, features, opt=3)
    machine.emit_object = machine.emit_assembly
    emit_object = machine_code._emit_object
    listings = []

    def emit_for_target(entry, modules):
        for module in (entry.module, *modules):
            module.triple = triple
            module.data_layout = str(machine.target_data)
        return emit_object(entry, modules)

    def keep_listing(function, signature, make):
        listings.append(make("microkernel").code)
        return code.Loaded(0, "")

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(target, "cpu", return_value=(triple, cpu, features)))
        stack.enter_context(mock.patch.object(numba_private, "target_machine", return_value=machine))
        stack.enter_context(mock.patch.object(machine_code, "_emit_object", emit_for_target))
        stack.enter_context(mock.patch.object(code, "loaded", keep_listing))
        for dtype in dtypes:
            lists.microkernel_address(np.dtype(dtype), tuning().tile_rows, tuning().tile_registers)
    return listings


if __name__ == "__main__":
    print(*microkernel_assembly(sys.argv[1], sys.argv[2:]), sep="\n")
