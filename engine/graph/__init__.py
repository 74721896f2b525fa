"""ONNX models, from their bytes to the steps that the operators use. model.py lists the passes."""
