"""What each operator means, written once for inference, the toolkit and the providers.

Each operator family has a module, named like its lowerings in the providers, and `table` collects
their rules. Only `schemas`, `unofficial_schemas` and `unofficial_bodies` may import onnx: providers
use the other modules when they start from the compile cache.
"""
