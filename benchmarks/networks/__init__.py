"""Pretrained networks in plain JAX, each with `load`, which gives its weights and its batches."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "examples"))
