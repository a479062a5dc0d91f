"""Maps of structural dissimilarity between an edit and its witnesses."""
