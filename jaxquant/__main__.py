"""`python -m jaxquant`: versions, CPU features and the kernels in use."""

import platform

import jax
import jaxlib.version
import numpy as np

from jaxquant._runtime import backend
from jaxquant._version import __version__


def main() -> None:
    native, requested = backend.extension, backend.requested()
    facts = {
        "jaxquant": __version__,
        "jax": jax.__version__,
        "jaxlib": jaxlib.version.__version__,
        "numpy": np.__version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "devices": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
        "extension": f"built on jaxlib {native.jaxlib_version}" if native else "missing",
        "cpu features": " ".join(native.cpu_features()) if native else "unknown",
        "back ends": " ".join(backend.backends()),
        "in use": backend.backends()[0] if requested == backend.AUTO else requested,
        "targets": " ".join(backend.cpu_targets) or "none",
        "cuda targets": " ".join(sorted(backend.cuda_targets)) or "none",
    }
    for name, value in facts.items():
        print(f"{name:<13}{value}")


if __name__ == "__main__":
    main()
