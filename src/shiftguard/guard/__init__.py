"""The guard, and the three kinds of state that it joins: model, fitted parts and stream."""
