"""`capkit eval`: choose the photos, get their captions, score them, and write what was asked for."""
