"""Keeps what pip, uv, Hugging Face, ccache and Triton download and compile, from one job to the next."""
