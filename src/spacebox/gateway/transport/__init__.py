"""TCP, TLS and SOCKS5 connections."""
