"""`top_k`: the best of each row of a product, ranked before anything rounds or clamps them."""

from __future__ import annotations

from gemmserve.engine.compile.builder import Builder, Value
from gemmserve.engine.errors import invalid
from gemmserve.engine.ops.parts import convert, product
from gemmserve.engine.ops.parts.activation import NONE
from gemmserve.engine.ops.parts.output import Epilogue
from gemmserve.engine.tensors.tensor import TensorInfo, reshaped
from gemmserve.kernels.buffers import FLOAT32, INT32
from gemmserve.kernels.steps import TopK


def best(
    builder: Builder, sums: product.Sums, bias: Value | None, epilogue: Epilogue
) -> tuple[Value, Value]:
    """The results and their indices. `epilogue` has their shape, with k as its last length."""
    k, rising = epilogue.final.shape[-1], epilogue.activation.is_rising
    by_column = sums.weight_scale is not None and sums.weight_scale.size > 1
    if epilogue.is_raw and by_column:
        complaint = "cannot rank results that each have their own scale; ask for float32 output"
        raise invalid("top_k", complaint)
    real = sums.is_real_with(bias) or epilogue.final.dtype == FLOAT32
    whole = rising and not real and not by_column  # accumulators then rank exactly
    keys = TensorInfo(sums.shape, INT32 if whole else FLOAT32)
    if real and epilogue.is_raw:
        raise product.no_accumulators(sums)
    ranked_by = Epilogue(keys, keys, NONE if rising else epilogue.activation)
    top, indices = _largest(builder, product.finish(builder, sums, bias, ranked_by), k)

    if real and rising:
        return convert.from_floats(builder, top, epilogue, "output"), indices
    if whole:
        return product.from_accumulators(builder, sums, top, epilogue), indices
    if epilogue.final.dtype == FLOAT32:
        return top, indices
    # Each column has its own multiplier, or the curve falls somewhere, so these results can be made
    # only in their columns. No step fetches by index, so they are ranked apart.
    results = product.finish(builder, sums, bias, epilogue.reshaped(sums.shape))
    return _largest(builder, results, k)[0], indices


def _largest(builder: Builder, scores: Value, k: int) -> tuple[Value, Value]:
    shape = (*scores.shape[:-1], k)
    values, indices = builder.allocate(scores.dtype, shape), builder.allocate(INT32, shape)
    builder.emit(
        TopK(
            input=scores.buffer.reshape(-1, scores.shape[-1]),
            output=values.reshape(-1, k),
            indices=indices.reshape(-1, k),
        )
    )
    info = reshaped(scores.info, shape, scores.info.axis)
    return Value(values, info), Value(indices, TensorInfo(shape, INT32))
