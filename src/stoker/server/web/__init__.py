"""The service's HTTP side: the pages, the JSON API and the metrics."""
