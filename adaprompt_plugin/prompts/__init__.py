"""Templates, the trainable prompt ensemble, and files of prompts."""
