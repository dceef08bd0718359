"""The drift monitor: a test martingale on the stream."""
