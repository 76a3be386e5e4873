"""HTTP for look-ups: sessions, credentials, deadlines and the page cache."""
