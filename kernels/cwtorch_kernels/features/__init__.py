"""Maps of the distance between the directions of two sets of feature vectors."""
