"""What the built-in decoder and the models of Transformers have in common."""
