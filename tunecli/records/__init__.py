"""The record types, the log, the summary and the library."""
