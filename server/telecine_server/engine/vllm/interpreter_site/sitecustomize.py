"""Makes vLLM use Triton under its interpreter. Python runs this as each vLLM process starts.

vLLM's CPU build turns Triton off, when first imported, unless Triton lists a "cpu" back end.
"""

from triton.backends import Backend, backends

_nvidia = backends["nvidia"]
backends.setdefault("cpu", Backend(compiler=_nvidia.compiler, driver=_nvidia.driver))
