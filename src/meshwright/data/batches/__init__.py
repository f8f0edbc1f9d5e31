"""The global order of samples, and each rank's share of a batch."""
