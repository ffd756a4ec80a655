"""All knowledge of what earlier releases stored. Each module has one call, made when that kind of thing is opened."""
