"""Mapping, importing and exporting pretrained weights."""
