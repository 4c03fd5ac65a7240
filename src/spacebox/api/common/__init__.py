"""What both APIs, the console and the proxy share."""
