"""Statistics on plain tensors, solved in float64."""
