from tests.null_gpu.control import IS_LOADED

collect_ignore_glob = [] if IS_LOADED else ["*.py"]  # `make test-null-gpu` runs these.
