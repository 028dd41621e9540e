"""Converters."""

from __future__ import annotations

from inloco._onnx.converters.arguments import Converter

CONVERTERS: dict[str, Converter] = {}
