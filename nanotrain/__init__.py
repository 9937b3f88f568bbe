"""Pretrain and fine-tune small language models.

The public surface is the commands (`python -m nanotrain.pretrain` and its siblings) and the names in
`__all__`. Every submodule is internal and may change.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
