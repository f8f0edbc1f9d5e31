"""Saving and loading a run's state in a form that no layout shows in."""
