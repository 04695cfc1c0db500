"""What a call may use: threads, memory and the machine."""
