"""SageMaker Debugger's rules, with its names and parameters.

Those that share code or a subject with one of our own rules are beside that rule instead.
"""
