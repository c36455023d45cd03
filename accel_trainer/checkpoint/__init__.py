"""Atomic, verified checkpoints made of safetensors and JSON."""
