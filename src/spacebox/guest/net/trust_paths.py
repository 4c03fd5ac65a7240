"""Where a guest's programs find the certificates that they should trust."""

# Where `update-ca-certificates` looks, so that running it loses nothing.
ANCHOR = "/usr/local/share/ca-certificates/spacebox.crt"
BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
JAVA_TRUSTSTORE = "/etc/ssl/spacebox.jks"
