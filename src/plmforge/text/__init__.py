"""Reading and writing tables, splitting them, and turning text into tokens."""
