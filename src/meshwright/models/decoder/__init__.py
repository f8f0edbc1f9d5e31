"""The built-in decoder: Llama, Mistral, Qwen2, Qwen3, Qwen3-MoE and Mixtral."""
