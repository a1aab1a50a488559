"""OpenAI's Responses API, implemented as a chat whose turns can be stored."""
