"""Where an optimizer's state lies, and how it reaches the kernels. None knows what it means."""
