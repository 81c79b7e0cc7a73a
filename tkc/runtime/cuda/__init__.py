"""The GPU back end: schedules, PTX and its launch."""
