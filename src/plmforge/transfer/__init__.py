"""Ways to carry a model over to a task. Each wraps the one loop, or changes what it trains."""
