"""What a model got right and wrong, and the page that shows it."""
