"""Run work in threads and in worker processes. Nothing here knows what the work is."""
