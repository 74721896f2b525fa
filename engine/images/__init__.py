"""Models that take images: what is stored of them, and the way from a file to their input.

The host decodes, resizes and crops (decoding.py). The device does the rest (front.py).
"""
