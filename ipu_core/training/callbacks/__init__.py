"""What happens around the loop: saving, stopping, and reporting."""
