"""Finding a job's data files, and reading them as rows. No torch."""
