"""The queues that one worker owns: backlog, dispatch, paging, expiry and memory limits. No I/O."""
