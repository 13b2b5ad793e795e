"""DFlash and its descendants (JetSpec, DSpark, DFlash2): one network, and a reader per layout."""
