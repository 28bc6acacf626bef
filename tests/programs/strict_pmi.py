"""Usage: strict_pmi.py PES PROGRAM ARGUMENTS

A launcher with the habits of `srun --mpi=pmi2`: it takes one init from each process, closes the socket
at a finalize, and answers an abort with SIGKILL. Its status is the highest of the processes'.
Where Slurm would hang on a second init, this kills the job.

With ARBITRARY=1 its mapping gives each process a machine of its own, as Slurm's does for an arbitrary
distribution. With COUNT=1 it prints the most requests that any process has made.
"""

import os
import socket
import subprocess
import sys
import threading

size = int(sys.argv[1])
is_arbitrary = "ARBITRARY" in os.environ
store = {"PMI_process_mapping": f"(vector,(0,{size},1))" if is_arbitrary else f"(vector,(0,1,{size}))"}
counts = {}
barrier = threading.Barrier(size)
FIXED = {
    "get_maxes": "maxes rc=0 kvsname_max=256 keylen_max=256 vallen_max=1024",
    "get_appnum": "appnum rc=0 appnum=-1",
    "get_universe_size": f"universe_size rc=0 size={size}",
    "get_my_kvsname": "my_kvsname rc=0 kvsname=7.0",
    "init": "response_to_init rc=0 pmi_version=1 pmi_subversion=1",
    "finalize": "finalize_ack rc=0",
    "put": "put_result rc=0",
    "barrier_in": "barrier_out rc=0",
}


def serve(connection):
    for index, line in enumerate(connection.makefile()):
        request = dict(word.split("=", 1) for word in line.split() if "=" in word)
        command = request["cmd"]
        counts[connection] = index + 1
        if command == "abort" or (command == "init") != (index == 0):
            print(f"strict_pmi: killing the job after {line!r}", file=sys.stderr)
            for process in processes:
                process.kill()
            return
        if command == "put":
            store[request["key"]] = request["value"]
        if command == "barrier_in":
            barrier.wait()
        value = store.get(request.get("key"))
        answer = FIXED.get(command, f"get_result rc=0 value={value}" if value else "get_result rc=1")
        connection.sendall(f"cmd={answer}\n".encode())
        if command == "finalize":
            connection.shutdown(socket.SHUT_RDWR)
            return


processes, connections = [], []
for rank in range(size):
    ours, theirs = socket.socketpair()
    variables = dict(PMI_FD=str(theirs.fileno()), PMI_RANK=str(rank), PMI_SIZE=str(size), PMI_JOBID="7.0")
    if is_arbitrary:
        variables["SLURM_GTIDS"] = ",".join(map(str, range(size)))
    processes.append(subprocess.Popen(sys.argv[2:], env=os.environ | variables, pass_fds=[theirs.fileno()]))
    connections.append(ours)
    theirs.close()
for connection in connections:
    threading.Thread(target=serve, args=[connection], daemon=True).start()
statuses = [process.wait() for process in processes]
if "COUNT" in os.environ:
    print(max(counts.values()), "requests", file=sys.stderr)
sys.exit(max(status if status >= 0 else 128 - status for status in statuses))
