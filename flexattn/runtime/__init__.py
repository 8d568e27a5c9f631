"""A call as a value, the plan that runs it, the operators and autograd."""
