"""Tests of the benchmarks and of the published figures. `make test` runs them."""
