"""Files of arrays: NumPy, HDF5, ONNX tensors and raw bytes."""
