"""Saving and loading a run's state, in a form that does not depend on the layout."""
