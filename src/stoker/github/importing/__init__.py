"""`stoker import`: copies the job results and test reports of past GitHub Actions runs into the store."""
