"""Thinking that an endpoint, or a results file, has left in a response."""


def after_thinking(response: str) -> str:
    """The text after the thinking. It is empty if the thinking never ended."""
    return response.rpartition("</think>")[2].partition("<think>")[0]


def split_thinking(response: str) -> tuple[str, str]:
    """Returns the thinking that a response begins with, if any, and the rest."""
    if "</think>" not in response and not response.lstrip().startswith("<think>"):
        return "", response
    thinking, _, rest = response.partition("</think>")
    return thinking.lstrip().removeprefix("<think>").strip(), rest.lstrip()
