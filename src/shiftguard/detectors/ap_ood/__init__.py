"""AP-OOD: attention pooling over token states."""
