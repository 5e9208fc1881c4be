"""Every detector against every attack and every kind of honest client."""
