"""OpenAI's protocol over the one engine: what a request may say, its sequences, and the web application."""
