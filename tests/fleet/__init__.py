"""Fleets on a real Valkey and a real Ray."""
