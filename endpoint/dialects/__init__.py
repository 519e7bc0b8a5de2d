"""Wire formats, translated to requests and from events. No torch and no web framework here."""
