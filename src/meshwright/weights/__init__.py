"""Pretrained weights: finding their files, reading parts of them, and mapping their names and shapes."""
