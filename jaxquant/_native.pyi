version: str
jaxlib_version: str

def cpu_features() -> list[str]: ...
def targets(platform: str) -> dict[str, object]:
    """The capsule of each XLA FFI handler, by its custom-call target."""

def plan_target() -> dict[str, object]:
    """The capsules of the plan's handlers, by stage."""

def plan_counts() -> dict[str, int]:
    """How many plans have run, and how many steps of each kind in them."""

def call_counts() -> dict[str, int]:
    """How many calls each usable instruction set has served, best set first."""

def cuda_calls() -> int: ...
