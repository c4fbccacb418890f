"""What the runtime needs when each rank is a process: agreement, borrowing and replicas."""
