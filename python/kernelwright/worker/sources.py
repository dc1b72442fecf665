"""The former name of a module, until its last importers have moved."""

import importlib
import sys

sys.modules[__name__] = importlib.import_module("kernelwright.worker.loading.sources")
