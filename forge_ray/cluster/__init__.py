"""The only code that imports Ray: it places the other packages' work on a cluster."""
