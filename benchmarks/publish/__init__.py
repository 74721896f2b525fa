"""Turns the saved figures into the tables of docs/performance.md and the chart of the README."""
