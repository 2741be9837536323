"""The ways in which a question is asked, and the id of each asking."""

from telecine.evals.tasks.video_mme.results import Question, VideoResults

WITHOUT, WITH, TRANSCRIPT = "without_subtitles", "with_subtitles", "with_transcript"
_BY_SUBTITLES = {"without": [WITHOUT], "with": [WITH], "both": [WITHOUT, WITH]}


def conditions_of(subtitles: str, transcript: bool) -> list[str]:
    return _BY_SUBTITLES[subtitles] + [TRANSCRIPT] * transcript


def turns_of(question: Question, rotations: bool) -> range:
    return range(len(question.options) if rotations else 1)


def item_id(condition: str, video: VideoResults, question: Question, turns: int = 0) -> str:
    rotation = f"rotated_{turns}/" if turns else ""
    return f"{rotation}{condition}/{video.video_id}/{question.question_id}"
