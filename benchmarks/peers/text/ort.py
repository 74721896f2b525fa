"""ONNX Runtime, with fused attention, norms and GELU."""

from __future__ import annotations

import logging
from pathlib import Path

import onnx

from benchmarks.harness.kept import kept
from benchmarks.peers.runtimes import onnx_session
from benchmarks.peers.text import Embed, graphs
from benchmarks.peers.text.encoder import Encoder

_INT8_ACTIVATIONS = 4  # an accuracy level


def build(folder: Path, converted: Path, threads: int, int8: bool = False, block: int = 0) -> Embed:
    encoder = Encoder(folder)
    name = f"ort-int8-{block}.onnx" if int8 else "ort.onnx"
    path = kept(converted / name, lambda path: _write(encoder, path, int8, block))
    session = onnx_session(path, threads)
    return encoder.padded(lambda ids, mask: session.run(None, {"ids": ids, "mask": mask})[0])


def write_in_blocks(model: onnx.ModelProto, block: int, path: Path) -> None:
    """In int8, with a scale for each block of so many weights."""
    from onnxruntime.quantization import matmul_nbits_quantizer as nbits

    settings = nbits.DefaultWeightOnlyQuantConfig(block, True, _INT8_ACTIVATIONS, bits=8)
    quantizer = nbits.MatMulNBitsQuantizer(model, algo_config=settings)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def _write(encoder: Encoder, path: Path, int8: bool, block: int) -> None:
    # Its int8 Attention takes no relative bias.
    apart = block or (int8 and encoder.config["model_type"] == "mpnet")
    model = (graphs.FusedButForProjections if apart else graphs.Fused)(encoder).model()
    logging.disable(logging.WARNING)  # the quantizers report every node
    if not int8:
        onnx.save(model, path)
    elif block:
        write_in_blocks(model, block, path)
    else:
        from onnxruntime.quantization import quantize_dynamic

        options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantize_dynamic(model, path, ["MatMul", "Attention"], extra_options=options)
