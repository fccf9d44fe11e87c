"""Language models: epkit beside onnxruntime and llama.cpp. `make bench-llm` runs it."""
