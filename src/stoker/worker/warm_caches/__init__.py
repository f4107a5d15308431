"""Keeps what pip, uv, Hugging Face, ccache and Triton download and compile, from one job to the next."""

from stoker.worker.warm_caches.folders import shared_folders

__all__ = ["shared_folders"]
