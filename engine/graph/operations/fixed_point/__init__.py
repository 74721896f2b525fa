"""Operations that round as LiteRT's reference kernels do, which docs/tflite.md spells out.

They take raw integers, and have each operand's quantization as a field.
"""
