"""Running kernels on batches, devices, threads and hosts. It knows no mathematics."""
