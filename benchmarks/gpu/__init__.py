"""The tests and benchmarks that need a GPU, on models with random weights. They download nothing."""
