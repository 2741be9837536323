"""What `telecine demo` runs on."""
