"""Whether two records differ, in their conditions and in their figures."""
