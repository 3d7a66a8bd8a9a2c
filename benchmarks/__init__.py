"""Speed beside the fastest peers. docs/performance.md explains the method."""
