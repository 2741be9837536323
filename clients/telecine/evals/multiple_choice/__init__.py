"""All that multiple-choice video benchmarks share. Start from benchmark.py."""
