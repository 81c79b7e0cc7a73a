"""The CPU back end: schedules, SIMD code and the threads that run it."""
