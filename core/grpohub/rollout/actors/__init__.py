"""Episode workers on Ray, for the setting `rollout.workers`.

    the run                          Ray's driver       each worker
    remote_groups - pool - cluster   ---  driver  ---   actor - host

The run decides when each episode starts and each request is sampled, by the code that it uses
without workers. A worker does the rest. The two call each other through a `Channel`, whose
messages the driver and the actor only carry.
"""
