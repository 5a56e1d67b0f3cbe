"""One module a suite, each with `tables(smoke: bool) -> list[Table]`. The runner finds them."""
