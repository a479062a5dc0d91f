"""Which of all source and candidate pairs some witness explains."""
