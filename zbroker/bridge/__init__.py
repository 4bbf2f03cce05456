"""The bridge process: connects to remote brokers, discovers them by multicast, and announces this broker."""
