"""The runtime with a process per rank: agreement, spread weights, replicas and tensor ranks."""
