"""Where a guest's programs find the certificates that they should trust."""

# `update-ca-certificates` reads this directory, so running it keeps our certificates.
ANCHOR = "/usr/local/share/ca-certificates/spacebox.crt"
BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
JAVA_TRUSTSTORE = "/etc/ssl/spacebox.jks"

# Many programs bring their own roots, and look at the system's only when told to.
ENVIRONMENT = {
    **dict.fromkeys(
        (
            *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE"),
            *("GIT_SSL_CAINFO", "CARGO_HTTP_CAINFO", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"),
        ),
        BUNDLE,
    ),
    "NODE_EXTRA_CA_CERTS": ANCHOR,
    "UV_NATIVE_TLS": "1",
    "JAVA_TOOL_OPTIONS": f"-Djavax.net.ssl.trustStore={JAVA_TRUSTSTORE}",
}
