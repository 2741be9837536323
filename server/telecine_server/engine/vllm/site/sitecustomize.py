"""Python runs this as each of vLLM's processes starts, before vLLM is imported."""

import logging
import os
import runpy
import sys
from importlib.machinery import PathFinder

# vLLM sets up its own log only after its imports, whose warnings would go to this handler.
if logging.lastResort and os.environ.get("VLLM_LOGGING_LEVEL") == "ERROR":
    logging.lastResort.setLevel(logging.ERROR)

# vLLM's CPU build turns Triton off, when first imported, unless Triton lists a "cpu" back end.
if os.environ.get("TRITON_INTERPRET") == os.environ.get("VLLM_USE_V2_MODEL_RUNNER") == "1":
    from triton.backends import Backend, backends

    _nvidia = backends["nvidia"]
    backends.setdefault("cpu", Backend(compiler=_nvidia.compiler, driver=_nvidia.driver))

# This file shadows any other sitecustomize on the path, so it runs that one too.
if __name__ == "sitecustomize":
    _others = [path for path in sys.path if path != os.path.dirname(__file__)]  # noqa: PTH120
    _hidden = PathFinder.find_spec(__name__, _others)
    if _hidden and _hidden.origin:
        runpy.run_path(_hidden.origin, run_name=__name__)
