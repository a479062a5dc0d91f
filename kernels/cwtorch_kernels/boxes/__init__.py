"""The bounding box and area of each label in a label map."""
