"""Gives each rank's share of a meta-device model its values, from files or from initialisers."""
