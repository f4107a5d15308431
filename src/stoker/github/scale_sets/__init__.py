"""The client for GitHub's runner scale sets, through which jobs find runners that are started on demand."""
