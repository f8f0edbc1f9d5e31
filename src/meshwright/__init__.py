"""Distributed training for PyTorch that gives the same run in any layout."""
