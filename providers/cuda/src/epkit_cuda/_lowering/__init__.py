"""How each operator is traced. The registry imports every module here."""
