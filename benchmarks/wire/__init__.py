"""Requests a second over HTTP, beside other servers. Run as `python -m benchmarks.wire`."""
