"""The manual, and the scripts that write its reference pages."""
