"""What `distgemm serve` runs. See docs/tools.md.

    clients --HTTP--> front --link--> rank 0 --the group--> the other ranks

The front is a process of its own. A launcher kills every rank once one is lost, and somebody has to
stay to answer 503. Nor does a request's Python then hold up the thread that feeds the GPU.
"""
