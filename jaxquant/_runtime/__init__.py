"""How a primitive reaches its kernel."""
