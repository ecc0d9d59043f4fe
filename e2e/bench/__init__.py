"""Benchmarks. Each runs as `python -m e2e.bench.NAME`."""
