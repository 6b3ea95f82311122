"""Training state to and from storage or memory."""
