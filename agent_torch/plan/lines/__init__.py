"""From a choice to the entries of a plan, and from those to text."""
