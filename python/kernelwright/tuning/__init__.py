"""What the tuner's workers do. The public functions of `tracer`, `builder` and `timer` answer requests from C++."""
