"""Run work in threads, in worker processes and on Ray. This package knows nothing about the work itself."""
