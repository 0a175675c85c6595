"""Probes in what Dynamo and Inductor compile."""
