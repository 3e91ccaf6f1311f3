"""The watermark state machine. It does no I/O and reads no clock."""
