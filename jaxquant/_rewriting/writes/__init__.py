"""Makes the updates of a cache happen in place, however they were written."""
