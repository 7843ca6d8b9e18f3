"""What every party needs: models and cuts, data, settings, the wire format and devices."""
