from tests.cuda_harness import any_gpu  # noqa: F401
