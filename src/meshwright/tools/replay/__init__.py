"""`meshwright replay`: one step of a stored run again, in any layout."""
