"""A result as a model or a person reads it. The models call in here, so they are imported only for their types."""
