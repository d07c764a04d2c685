"""Nets, streams, requests and the one scheduler."""
