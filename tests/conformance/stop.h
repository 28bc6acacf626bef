/* Stopping a peer's process on this machine, to show what does not need its CPU. */
#ifndef STOP_H
#define STOP_H

#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

static inline int has_running_thread(pid_t process) {
    char pattern[64], state;
    glob_t threads;
    int is_running = 0;
    snprintf(pattern, sizeof pattern, "/proc/%d/task/*/stat", process);
    glob(pattern, 0, NULL, &threads);
    for (size_t i = 0; i < threads.gl_pathc; i++) {
        FILE *stat = fopen(threads.gl_pathv[i], "r");
        is_running |= !stat || fscanf(stat, "%*d (%*[^)]) %c", &state) != 1 || state != 'T';
        if (stat) fclose(stat);
    }
    globfree(&threads);
    return is_running;
}

static pid_t stopped_process;

static inline void report_wait(int signal) {
    static const char message[] = "an operation has waited for the stopped process\n";
    (void)signal;
    kill(stopped_process, SIGCONT);
    _exit(write(2, message, sizeof message - 1) > 0 ? 9 : 10);
}

/* Returns once all threads of the process have stopped. The program fails unless it calls `resume` soon. */
static inline void stop(pid_t process) {
    kill(stopped_process = process, SIGSTOP);
    while (has_running_thread(process)) usleep(1000);
    signal(SIGALRM, report_wait);
    alarm(20);
}

static inline void resume(void) {
    alarm(0);
    kill(stopped_process, SIGCONT);
}

#endif
