"""Turns the saved figures into the tables and charts of the manual."""
