"""What runs inside the sandboxed processes that the C++ supervisor starts."""
