"""Speed and quality benchmarks; docs/benchmarks.md says how to run them."""
