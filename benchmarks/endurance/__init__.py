"""Overload, crashes, a soak and growth, against real server processes on loopback (Linux)."""
