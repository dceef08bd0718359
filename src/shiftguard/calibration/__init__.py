"""The conformal threshold."""
