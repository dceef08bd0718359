"""Thresholds, p-values and drift."""
