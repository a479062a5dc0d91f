"""Two images as the means and variances of small square cells."""
