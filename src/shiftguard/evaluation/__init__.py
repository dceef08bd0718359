"""Measuring detectors and adapters."""
