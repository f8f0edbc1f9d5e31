"""Any causal language model of Transformers as a provider."""
