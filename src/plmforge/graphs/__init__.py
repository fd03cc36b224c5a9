"""ONNX graphs, derived by running the modules of `nn/` on symbols."""
