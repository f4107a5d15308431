"""The rules of `stoker check`.

To add one, write a `check` function here that yields a `Finding` for each mistake, add the rule's id to
`findings.RULES`, call the function from `review`, and describe the rule in the manual's page on `stoker check`.
"""
