"""The arithmetic that depends on the device. `choose.py` picks it once, and models get it as a value."""
