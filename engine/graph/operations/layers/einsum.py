"""Einstein sums, as sums along axes and one matrix product."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from gemmserve.engine.graph.operation import NodeContext, Operation
from gemmserve.engine.graph.operations.layers.products import MatMul
from gemmserve.engine.graph.operations.shared.along_axes import reduced
from gemmserve.engine.graph.operations.shared.axes import check_rank, with_one_scale
from gemmserve.engine.graph.refusals import malformed, unsupported
from gemmserve.engine.graph.view import View
from gemmserve.engine.tensors.tensor import MAX_RANK
from gemmserve.kernels.tensor_steps import Reducer

_WORD = r"[a-zA-Z]{0,8}(?:\.\.\.[a-zA-Z]{0,8})?"
_EQUATION = re.compile(rf"({_WORD}(?:,{_WORD})?)(?:->({_WORD}))?")
_UNNAMED = "".join(map(str, range(MAX_RANK)))  # the letters of an ellipsis


@dataclass(frozen=True)
class Einsum(Operation):
    """One operand or two, as in NumPy. None may have the same letter twice."""

    equation: str

    def lower(self, node: NodeContext) -> View:
        operands = [with_one_scale(node, operand) for operand in node.operands()]
        words, result = self._words([operand.rank for operand in operands])
        row, mixes = result[:1], False
        for index, (word, operand) in enumerate(zip(words, operands, strict=True)):
            spans_rows = row in word and operand.shape[word.index(row) :][:1] > (1,)
            mixes |= word[:1] != row if node.varies(index) else spans_rows
            wanted = result + "".join(words[:index] + words[index + 1 :])
            if alone := [axis for axis, letter in enumerate(word) if letter not in wanted]:
                floats = operand.floats(node.builder)
                operands[index] = reduced(node, floats, alone, Reducer.SUM, keep=False)
                words[index] = "".join(letter for letter in word if letter in wanted)
        view, word = operands[0], words[0]
        if len(operands) > 1:
            view, word = _product(node, operands, words, result)
        node.mixes_rows = mixes
        return view.transposed([word.index(letter) for letter in result])

    def _words(self, ranks: list[int]) -> tuple[list[str], str]:
        """A letter for each axis of each operand, and of the result."""
        match = _EQUATION.fullmatch(self.equation.replace(" ", ""))
        if not match or len(words := match[1].split(",")) != len(ranks):
            raise malformed(f"its equation is not one of {len(ranks)} operands")
        for index, rank in enumerate(ranks):
            unnamed = rank - len(words[index].replace("...", ""))
            words[index] = words[index].replace("...", _UNNAMED[MAX_RANK - unnamed :])
            if len(words[index]) != rank:
                raise malformed(f"its equation does not fit an operand of {rank} dimensions")
            if len(set(words[index])) < rank:
                raise unsupported("it takes a diagonal")
        letters = sorted("".join(words))
        once = "".join(one for one in letters if one.isalpha() and letters.count(one) == 1)
        result = f"...{once}" if match[2] is None else match[2]
        result = result.replace("...", "".join(one for one in _UNNAMED if one in letters))
        if len(set(result).intersection(letters)) < len(result):
            raise malformed("each letter of its result must be an operand's, and come once")
        check_rank(len(result))
        return words, result


def _product(
    node: NodeContext, operands: list[View], words: list[str], result: str
) -> tuple[View, str]:
    first = int(result[:1] not in words[0])  # the rows come from the left
    a, b, left, right = operands[first], operands[1 - first], words[first], words[1 - first]
    batch = [one for one in result if one in left and one in right]
    rows, columns = ([one for one in result if one not in other] for other in (right, left))
    depth = [one for one in left if one not in result]
    if any(a.shape[left.index(one)] != b.shape[right.index(one)] for one in depth):
        raise unsupported("the axes that it sums along must be equally long")
    check_rank(len(batch) + 2)

    def matrices(operand: View, word: str, down: list[str], across: list[str]) -> str:
        lengths = dict(zip(word, operand.shape, strict=True))
        axes = [*([one] for one in batch), down, across]
        moved = operand.arranged(node.builder, [word.index(one) for axis in axes for one in axis])
        value = moved.value.reshape([math.prod(lengths[one] for one in axis) for axis in axes])
        return node.named(View.of(value, dtype=operand.dtype), *node.inputs)

    factors = matrices(a, left, rows, depth), matrices(b, right, depth, columns)
    product = node.view(node.part(MatMul(), *factors)).arranged(node.builder)
    lengths = dict(zip(left + right, a.shape + b.shape, strict=True))
    value = product.value.reshape((*product.shape[:-2], *(lengths[one] for one in rows + columns)))
    return View.of(value, dtype=product.dtype), "".join(batch + rows + columns)
