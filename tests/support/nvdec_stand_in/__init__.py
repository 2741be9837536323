"""A stand-in NVIDIA driver under the real PyAV wheel, built with the C compiler when it is needed.

FFmpeg's own NVDEC code runs on it, and the CPU's decoder supplies the pixels. It shows what is
asked of a driver and in what order: never speed, and never what a real driver would answer.
"""

import os
import re
import subprocess
from pathlib import Path

import av

from tests.support.nvdec_stand_in.state import FUNCTIONS, State

# The driver reports a picture that holds these bytes as damaged and concealed.
DAMAGE = b"damaged!" * 4

_HERE = Path(__file__).parent
# First on PYTHONPATH, this folder stands in for the GPU back ends of DALI and decord.
LIBRARIES = _HERE / "libraries"
_FOLDER_VARIABLE = "NVDEC_STAND_IN"


def environment(folder, engines=2, av1=True):
    """The variables to add, so that a process and its children use the stand-in."""
    folder = Path(folder, "nvdec-stand-in").resolve()
    if not folder.exists():
        folder.mkdir(parents=True)
        _build(folder)
    State.open(folder / "state").reset(engines, av1)
    added = {"LD_LIBRARY_PATH": folder, "LD_PRELOAD": folder / "true_pixels.so"}
    joined = {
        name: ":".join(filter(None, [str(path), os.environ.get(name)]))
        for name, path in added.items()
    }
    return joined | {_FOLDER_VARIABLE: str(folder)}


def state(variables=os.environ):
    """The counters of the stand-in that these environment variables name."""
    return State.open(Path(variables[_FOLDER_VARIABLE], "state"))


def _build(folder):
    libraries = Path(av.__file__).parents[1] / "av.libs"
    avcodec, avutil = (next(libraries.glob(f"lib{name}-*")) for name in ("avcodec", "avutil"))
    # FFmpeg looks up many functions that decoding never calls. Each of those fails.
    wanted = re.findall(
        rb"\0(cu(?:vid)?[A-Z]\w+)(?=\0)", avcodec.read_bytes() + avutil.read_bytes()
    )
    written = re.findall(rb"^int (cu\w+)", (_HERE / "driver.c").read_bytes(), re.M)
    unused = [f"int {name.decode()}() {{ return 801; }}\n" for name in set(wanted) - set(written)]
    (folder / "unused.c").write_text("".join(unused))
    names = "".join(f"F_{name}, " for name in FUNCTIONS)
    (folder / "functions.h").write_text(f"enum {{ {names}FUNCTIONS }};\n")
    # The symbol version keeps other packages' copies of FFmpeg away from true_pixels.c.
    major = av.library_versions["libavcodec"][0]
    (folder / "versions").write_text(f"LIBAVCODEC_{major} {{ global: avcodec_*; local: *; }};\n")
    strings = {
        "STATE_PATH": folder / "state",
        "LIBAVCODEC_PATH": avcodec,
        "DAMAGE": DAMAGE.decode(),
    }
    command = ["cc", "-std=gnu11", "-O1", "-shared", "-fPIC", "-I."]
    command += [f'-D{name}="{value}"' for name, value in strings.items()]
    for arguments in (
        ["-o", "libcuda.so.1", _HERE / "driver.c", "unused.c"],
        ["-o", "true_pixels.so", _HERE / "true_pixels.c", "-Wl,--version-script=versions"],
    ):
        subprocess.run(command + arguments, cwd=folder, check=True)
    (folder / "libnvcuvid.so.1").symlink_to("libcuda.so.1")
