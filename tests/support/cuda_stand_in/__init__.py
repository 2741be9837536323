"""A stand-in for torch's CUDA device, on which the server's GPU branches run without a GPU.

Its tensors say "cuda" and hold CPU data. It refuses what CUDA refuses, limits memory, and counts
copies and syncs by source line. It shows control flow, and never speed or what a driver does.
"""

import os
from pathlib import Path

from tests.support.cuda_stand_in.events import FOLDER_VARIABLE

SIZE_VARIABLE = "CUDA_STAND_IN_GIB"

_HERE = Path(__file__).parent


def environment(folder, gib=80):
    """The extra variables under which a process and its children get the stand-in with torch.

    `events.read(folder)` gives what they did.
    """
    folder.mkdir(parents=True, exist_ok=True)
    paths = [str(_HERE / "site"), str(_HERE.parents[2]), os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "TRITON_INTERPRET": "1",
        FOLDER_VARIABLE: str(folder),
        SIZE_VARIABLE: str(gib),
    }
