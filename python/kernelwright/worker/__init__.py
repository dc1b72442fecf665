"""What runs inside the sandboxed processes. The supervisor starts the modules here; the folders hold their parts."""
