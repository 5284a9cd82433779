# Installs what was built.
