import numpy as np

version: str
jaxlib_version: str

def cpu_features() -> list[str]: ...
def targets(platform: str) -> dict[str, object]:
    """The capsule of each XLA FFI handler, by its custom-call target."""

def plan_target() -> dict[str, object]:
    """The capsules of the plan's handlers, by stage."""

def plan_operators() -> dict[str, dict[str, bool]]:
    """The operands of each operator that a plan takes, in order, and whether each may vary."""

def lend(digest: str, array: np.ndarray) -> object:
    """Lets plans read an array of bytes under its digest, for as long as the result lives."""

def arranged_bytes() -> int:
    """The bytes of the constants that all prepared plans hold together."""

def fused_products() -> int:
    """Returns how many products have run on the fused kernels outside the stages of a plan."""

def plan_counts() -> dict[str, int]:
    """How many plans have run, and how many steps of each kind in them."""

def call_counts() -> dict[str, int]:
    """How many calls each usable instruction set has served, best set first."""

def cuda_calls() -> int: ...
def gpu_runs_primitives(device: int) -> bool:
    """Whether that GPU can load the primitives' kernels. Only a build with CUDA has this."""

def gpu_runs_products(device: int) -> bool:
    """Whether that GPU can load the products' kernels. Only a build with CUDA has this."""
