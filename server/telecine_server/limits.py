"""What one request may ask for, and how much work the server holds at once."""

MAX_KEPT_FRAME_BYTES = 8 * 2**30  # Of one video, on the general route.
MAX_PARTS = 1024
MAX_LOCATED = 4096
MAX_CHOICES = 64
MAX_LOGPROBS = 20
MAX_STOPS = 16
MAX_STOP_LENGTH = 256
DEFAULT_MAX_TOKENS = 256
THINKING_MAX_TOKENS = 8192  # The default where the model may think, as in the benchmarks.

RUNNING_QUERIES = 256
ACCEPTED_QUERIES = 4096
SPARE_QUERIES = 256  # Beyond those, for connections that hold no other.
OPEN_CALLS = 8192
QUERIES_PER_STREAM = 256
HELD_SHARE_OF_MEMORY = (
    0.2  # For running queries' visual tokens. The engine's copy is as much again.
)
DECODING_AT_ONCE = 4
UPLOAD_SILENCE_SECONDS = 60
