"""Tables of made-up questions on many videos."""

import csv


def write_questions(path, videos, each=3):
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["video", "question", "A", "B", "answer"])
        for video in videos:
            table.writerows([video, f"Is part {n} bright?", "Yes", "No", "A"] for n in range(each))
    return path


def skipped_box(stamp):
    """An MP4 `free` box, to end a file with. Readers of other formats stop before they reach it."""
    return (8 + len(stamp)).to_bytes(4) + b"free" + stamp


def distinct_copy(video, path, number):
    """An MP4 or JPEG with the same pictures and another hash."""
    path.write_bytes(video.read_bytes() + skipped_box(number.to_bytes(8)))
    return path
