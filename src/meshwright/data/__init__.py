"""From users' files to the micro-batches of a step."""
