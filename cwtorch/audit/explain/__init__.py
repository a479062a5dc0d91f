"""Why one pair was accepted or rejected: minimal certificates, the nerve, words and a picture."""
