"""The fixed parts of an emitted file's host code. A file gets a copy of each definition that it uses."""
