"""Telling people of findings while a job runs."""
