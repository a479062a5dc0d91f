"""The methods of `confidence_bounds`. docs/intervals.md proves them."""
