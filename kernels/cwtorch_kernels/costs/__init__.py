"""Regional costs of witnesses, stored or warped, and their gradients."""
