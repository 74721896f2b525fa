"""Whole models, called from Python."""
