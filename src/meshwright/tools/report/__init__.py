"""`meshwright report`: runs as one self-contained page. `runs` reads, `charts` draws and `page` writes."""
