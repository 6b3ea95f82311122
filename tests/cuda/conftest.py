from tests.cuda.driver import is_loaded

# `make test-cuda` starts these over the stand-in driver.
collect_ignore_glob = [] if is_loaded() else ["test_*.py"]
