"""From text, tables, chats and images to the token sequences that a pass runs over."""
