"""The processes behind `smdebug-stream run` and `serve`, which start the bus and the user's job.

The *bus* is the set of actors that merge the ranks' steps, run the rules and store the run.

    task           what `run` does, from its start to its exit status
    host           starts one run's bus, acts on its alerts, and finishes the run
    retries        starts the command again, when the bus says so
    verdicts       triages each failed launch, for the bus and the actions
    bus_client     a launcher's connection to the bus
    spool_agent    sends the frames that ended processes left on this host's disk
    spool_import   does the same after the job, for `smdebug-stream import`
    standalone     hosts the bus for a script that makes a hook and is not under `run`
    crashes/       reports the processes that die without a word, or before they are ranks
    job/           the user's command as a child process
    discovery/     how a job's hosts find the bus
"""
