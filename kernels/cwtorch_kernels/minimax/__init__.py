"""Minimax fits of linear witnesses, from their Gram matrices. They are small, and run on the host."""
