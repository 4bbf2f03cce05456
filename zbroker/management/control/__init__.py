"""Requests that clients of any protocol send to the control destinations of ActiveMQ."""
