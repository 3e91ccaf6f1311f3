"""Reports the processes of this host that die without a word, or before they are ranks."""
