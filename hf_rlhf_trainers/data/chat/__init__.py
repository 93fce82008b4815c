"""Conversations, and the chat templates that write them."""
