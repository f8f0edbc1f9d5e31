"""What stops a run early, and says why: signals, hangs and failures."""
