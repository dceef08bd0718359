"""Faster ways to run a model, which give its answers within rounding."""
