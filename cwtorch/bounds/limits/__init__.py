"""The methods of `confidence_bounds`. docs/interval-proofs.md proves them."""
