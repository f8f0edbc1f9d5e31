"""A checkpoint as a folder that Transformers or PEFT loads."""
