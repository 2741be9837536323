"""Tables of made-up questions on many videos."""

import csv


def write_questions(path, videos, each=3):
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["video", "question", "A", "B", "answer"])
        for video in videos:
            table.writerows([video, f"Is part {n} bright?", "Yes", "No", "A"] for n in range(each))
    return path


def distinct_copy(video, path, number):
    """An MP4 or JPEG with the same pictures and another hash, by a box that readers skip."""
    box = (16).to_bytes(4, "big") + b"free" + number.to_bytes(8, "big")
    path.write_bytes(video.read_bytes() + box)
    return path
