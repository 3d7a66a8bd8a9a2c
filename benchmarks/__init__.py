"""Speed beside the fastest peers. docs/performance.md explains the method."""

import sys
from pathlib import Path

# The examples are scripts, which import each other by their plain names.
sys.path.append(str(Path(__file__).parents[1] / "examples"))
