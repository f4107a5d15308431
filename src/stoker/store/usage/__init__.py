"""Where GPU time, waiting and money go: `stoker usage`, its page and its API route."""
