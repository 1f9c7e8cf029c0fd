"""What is on disk, and how it gets into memory."""
