"""Which samples make up each step, and how they reach the device."""
