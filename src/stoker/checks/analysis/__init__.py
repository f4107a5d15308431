"""Works out, without running a workflow, which legs it has and what their expressions evaluate to."""
