"""ONNX Runtime, torch and TensorRT. Each is imported only when it is tried."""
