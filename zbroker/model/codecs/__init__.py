"""One codec for each format in which message properties and bodies are received and stored."""
