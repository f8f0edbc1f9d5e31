"""A model's description: its architecture, the spellings of its config, and how it splits. No torch."""
