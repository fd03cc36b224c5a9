"""Errors, messages, safe writes and hardware."""
