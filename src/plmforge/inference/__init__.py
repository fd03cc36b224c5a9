"""Running a finished model."""
