"""Statistics on plain tensors, solved in float64 on the CPU, since some devices have none."""
