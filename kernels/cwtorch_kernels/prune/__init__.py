"""Which cells of a table to read next, and how closely, so that an exact audit reads few of them."""
