"""The stage of tuning that times whole models."""
