"""Messages to tokens and back: templates, thinking and tool formats."""
