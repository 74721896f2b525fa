"""Attention as model files write it, and the parts of the encoders that we build ourselves."""
