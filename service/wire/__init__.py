"""The encodings: one file for each, between bytes and a request's fields or its results."""
