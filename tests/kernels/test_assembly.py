"""What LLVM makes of the portable microkernel, on CPUs that the tests don't run on."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from llvmlite import binding

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(binding.llvm_version_info < (19,), reason="an older LLVM knows neither these CPUs nor patterns"),
]


def inner_loop(cpu, instruction, cell="int32"):
    """Return the basic block of the microkernel that has the instruction most often."""
    command = [sys.executable, Path(__file__).with_name("cross_compile.py"), cpu, cell]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return max(re.split(r"\n\.LBB\w+:", listing), key=lambda block: block.count(instruction))


@pytest.mark.parametrize(
    ("cpu", "instruction", "sums"),
    [
        ("znver3", "vpmaddwd", 12),
        ("alderlake", "vpdpwssd", 12),
        ("skylake-avx512", "vpmaddwd", 24),
        ("icelake-server", "vpdpwssd", 24),
    ],
)
def test_each_int16_sum_takes_one_multiplication_and_stays_in_its_register(cpu, instruction, sums):
    loop = inner_loop(cpu, instruction)
    assert loop.count(instruction) == sums
    assert not re.search(r"%[xyz]mm.*%rsp|%rsp.*%[xyz]mm", loop)


def test_arm_multiplies_and_widens_in_one_instruction():
    assert inner_loop("neoverse-n1", "smlal").count("smlal") == 2 * 24


def test_arm_keeps_float_sums_in_registers():
    loop = inner_loop("neoverse-n1", "fmla", cell="float32")
    assert loop.count("fmla") == 24
    assert "[sp" not in loop
