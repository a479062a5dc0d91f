"""From masks and borders to the audited pixels, and each role's weight on them."""
