"""The trainer and its loop, with the saving and the reporting that the loop calls."""
