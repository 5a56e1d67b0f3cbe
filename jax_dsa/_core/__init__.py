"""What every op is built from. It knows no op and no format."""
