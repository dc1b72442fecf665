"""A worker as a process: its sandbox, and its conversation with the supervisor."""
