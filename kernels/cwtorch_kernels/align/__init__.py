"""The steps of fitting one warp and one tone curve to a pair."""
