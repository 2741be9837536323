"""Limits on the files that are read, and on the memory and time that decoding takes."""

MAX_FILE_FRAMES = 10_000_000
MAX_FRAMES = 4096
MAX_SIDE = 8192
MAX_PIXELS = MAX_SIDE**2
READ_AHEAD_BYTES = 256 * 2**20
DECODER_SILENCE_SECONDS = 60
DECODER_START_SECONDS = 600
