"""Facts about models and servers, loaded from the TOML files in this package."""
