"""Measuring and predicting: workloads, replay in virtual time, reports and benchmarks."""
