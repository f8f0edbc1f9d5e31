"""A model's description: its architecture, parameters, config spellings and layout. No torch."""
