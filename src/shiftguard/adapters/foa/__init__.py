"""FOA: prompts that are searched without gradients."""
