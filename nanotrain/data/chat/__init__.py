"""From a row to a conversation, and from that to tokens."""
