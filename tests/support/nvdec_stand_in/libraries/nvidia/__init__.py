"""Puts the stand-in for DALI ahead of NVIDIA's other packages."""

from pkgutil import extend_path

__path__ = extend_path(__path__, __name__)
