"""From examples to loss terms, decisions and scores."""
