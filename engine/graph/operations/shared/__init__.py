"""Helpers that operations of every kind use. None is an operation itself."""
