"""``--check``: whether a whole plan would install on its worker, told by metadata alone."""
