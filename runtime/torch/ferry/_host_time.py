"""What the package's own host time is counted as, by `_C.Runtime.timed`. By FerryHostWork."""

BATCHES = 0
READBACK = 1
WEIGHTS = 4
DATA = 7  # Waiting for the trainer's source of batches.
BACKGROUND = 9  # A helper thread, on which nothing is counted.
