"""Published systems and default settings, as values."""
