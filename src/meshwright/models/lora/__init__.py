"""Low-rank adapters (Hu et al., 2021), added in place so that every weight keeps its name."""
