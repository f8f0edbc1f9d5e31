"""Commands built on the trainer and unknown to it."""
