"""Dropout, batch norm and collectives, as plain functions."""
