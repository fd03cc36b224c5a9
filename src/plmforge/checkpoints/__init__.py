"""The model folder, and the two-way tables for transformers' families."""
