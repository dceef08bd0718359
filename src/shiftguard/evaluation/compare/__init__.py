"""Ranking detectors on your own data."""
