"""The matrix kernels keep their sums in registers, as the compiler built them.

`make test-registers` runs this. A kernel that fails it gives the right bytes at a third of its
speed, which no other test would notice. This machine need not have its instructions.
"""

import platform
import re
import subprocess

import pytest

from gemmserve.kernels.cpu import _native

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="it reads x86 code")

TILE = 8  # a loop with this many multiplications is a tile's
STACK_STORE = re.compile(r"vmov\w+ +%[yz]mm\d+,\S*\(%r[sb]p\)")


def innermost_loops(file):
    """The text of each loop that has no branch but its last."""
    command = ["objdump", "--disassemble", "--no-show-raw-insn", file]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    straight = {}
    for address, instruction in re.findall(r"^ *(\w+):\t(.*)", listing, re.MULTILINE):
        straight[address] = instruction
        if instruction.startswith(("j", "ret", "call")):
            target = re.match(r"j\w+ +(\w+)", instruction)
            if target and target[1] in straight:
                yield "\n".join(list(straight.values())[list(straight).index(target[1]) :])
            straight = {}


@pytest.fixture(scope="module")
def loops():
    return list(innermost_loops(_native.__file__))


@pytest.mark.parametrize("product", ["vpdpbusd", "vpdpwssd", "vpmaddwd", "vfmadd"])
def test_no_tile_keeps_its_sums_on_the_stack(loops, product):
    tiles = [loop for loop in loops if loop.count(product) >= TILE]
    assert tiles
    spilling = [loop for loop in tiles if len(STACK_STORE.findall(loop)) >= loop.count(product)]
    assert not spilling, spilling[0]


def test_the_full_float_tile_of_avx2_keeps_no_sum_on_the_stack(loops):
    """It has one register to spare, and a single sum in memory costs a third of its speed."""
    tiles = [loop for loop in loops if loop.count("vfmadd") == 2 * 6 * 2 and "zmm" not in loop]
    assert tiles
    spilling = [loop for loop in tiles if STACK_STORE.search(loop)]
    assert not spilling, spilling[0]
