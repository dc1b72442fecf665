"""What Hugging Face's transformers keeps on a model. It is not imported."""

# `generate` keeps `torch.compile(self.__call__)` in these, and makes it again where they are absent.
COMPILED_CALL = ("_compiled_call", "_last_compile_config")
