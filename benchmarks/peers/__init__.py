"""The same ops in other libraries. Each module is imported only if its library is installed."""
