"""Text: passages, chats and windows, and their tokens."""
