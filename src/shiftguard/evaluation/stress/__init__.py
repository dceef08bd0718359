"""Measuring adapters under shift."""
