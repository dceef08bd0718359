"""The adapter that is safe to leave on."""
