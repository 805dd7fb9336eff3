"""What people read: messages, progress and tables."""
