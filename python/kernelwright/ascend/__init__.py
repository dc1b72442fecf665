"""Scripts for the Python that has Triton-Ascend. It takes Triton's place, so it cannot be the judge's own."""
