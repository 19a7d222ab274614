"""Turns prompts, chats and examples into token ids."""
