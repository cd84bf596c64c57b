"""What a client can ask beside the stream: prompts, whole sequences and evaluations."""
