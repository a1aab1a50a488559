"""OpenAI's Responses API, as a chat whose turns are items and may be kept."""
