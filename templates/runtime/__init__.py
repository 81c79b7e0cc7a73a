"""The runtime, whose files are pasted into generated modules as they need them."""
