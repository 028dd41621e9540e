"""The backend of `torch.compile`. PyTorch finds it by entry point, and nothing else imports it."""
