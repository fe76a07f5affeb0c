"""Benchmarks. Each checks a result against the reference before it times it."""
