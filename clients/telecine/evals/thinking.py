"""Thinking that an endpoint, or a results file, has left in a response."""


def after_thinking(response: str) -> str:
    """The text after the thinking. It is empty if the thinking never ended."""
    return response.rpartition("</think>")[2].partition("<think>")[0]
