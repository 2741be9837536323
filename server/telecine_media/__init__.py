"""Indexes videos and decodes chosen frames, in worker processes that can be killed.

The server and the client both use this package, and it imports neither. Its entry points are:

- `reader.open_reader`: frame indexes, frames, images and audio from a pool of workers.
- `frame_sampling`: which frames to take, and at what size.
- `export`: frames as JPEG and PNG files.
- `image`: still images, read in the caller's process.

`image`, `errors` and `limits` need only Pillow. The others need the `frames` extra.
"""
