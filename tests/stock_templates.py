"""The chat templates of real models, as TRL ships them."""

import importlib.util
from pathlib import Path

STOCK = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
