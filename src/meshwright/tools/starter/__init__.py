"""`meshwright init`: a job that runs as it is, on text that every Python installation has. No torch."""
