"""Commands on stored records."""
