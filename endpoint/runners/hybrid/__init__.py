"""Models whose layers keep a recurrent state, such as Qwen3.5, LFM2 and Mamba."""
