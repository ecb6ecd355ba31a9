"""From text to ids: a reference library defines them, and a fast engine produces them where it is known to agree."""
