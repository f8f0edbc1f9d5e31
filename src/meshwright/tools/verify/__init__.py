"""`meshwright verify`: `run` runs a job twice, `verdict` compares the two, and `shrink` makes a job small."""
