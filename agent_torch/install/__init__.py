"""Installing a plan into an environment. ``session`` has the steps, in order."""
