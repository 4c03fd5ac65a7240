"""Where a guest's programs find the certificates that they should trust."""

# `update-ca-certificates` reads this directory, so running it keeps our certificates.
ANCHOR = "/usr/local/share/ca-certificates/spacebox.crt"
BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
JAVA_TRUSTSTORE = "/etc/ssl/spacebox.jks"
