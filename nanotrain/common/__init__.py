"""Errors, files, the console and validation, which every layer uses."""

from nanotrain.common.errors import Stopped, UserError, did_you_mean

__version__ = "0.9.0"
