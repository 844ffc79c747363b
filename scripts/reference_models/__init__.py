"""The parts of make_reference_models.py."""
