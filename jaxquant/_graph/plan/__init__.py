"""Runs each stretch of native layers of a concrete Model as one custom call. See native/plan."""
