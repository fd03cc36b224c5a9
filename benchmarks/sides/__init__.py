"""One module for each side of a comparison. The harness calls each function in a fresh process."""
