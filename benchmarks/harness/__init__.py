"""What the benchmarks share: problems, timing, reports, and server processes."""
