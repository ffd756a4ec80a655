"""What the commands and the page both read, and what they can do."""
