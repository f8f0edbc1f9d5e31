"""The built-in decoder, Transformers models and LoRA. Each says how it is split."""
