//! Watching a running job, and deciding when and how it ends.

use super::pmi::{PeState, Server};
use super::signals::{ENDING, Signals};
use super::spawn::Process;
use super::stopped;
use anyhow::Result;
use farside_core::api::{RunningJob, name_pes, say};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::signal::{Signal, Signal::*, killpg, raise};
use std::collections::HashMap;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

/// The delay from a PE's failure to SIGTERM. Other PEs may be about to print what went wrong and
/// exit by themselves.
const TERM_DELAY: Duration = Duration::from_millis(200);
/// The delay from a PE's failure to SIGKILL.
const KILL_DELAY: Duration = Duration::from_millis(600);
/// The delay from a signal that ends the job, such as Ctrl-C, to SIGKILL.
const KILL_DELAY_AFTER_SIGNAL: Duration = Duration::from_secs(2);
/// How long a PE that has aborted the job may spend in its exit handlers before it is killed.
const EXIT_HANDLER_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the job may run on after a PE exits without finalizing, before the user is told.
const EARLY_EXIT_WARNING_DELAY: Duration = Duration::from_secs(2);

/// The status of a job that `--timeout` has ended. It is that of the `timeout` command.
const TIMED_OUT: u8 = 124;

/// The exit status of a job that failed or was aborted, and what to tell the user.
pub struct JobOutcome {
    pub status: u8,
    pub cause: Option<String>,
}

/// What to do when a timer expires.
enum TimerAction {
    /// Signal every PE except those that have aborted the job themselves.
    SignalOthers(Signal),
    KillAll,
    /// Tell the user that this PE exited without finalizing.
    WarnOfEarlyExit(usize),
    PollStopped,
    /// End the job, which has run for this long.
    TimeOut(Duration),
}

pub struct Job {
    processes: Vec<Process>,
    /// The PE of each process id that has not been reaped yet.
    running: HashMap<i32, usize>,
    pmi: Server,
    outcome: Option<JobOutcome>,
    /// The first PE to exit.
    first_exited: Option<usize>,
    /// The signal from outside that asked the job to end.
    interrupted: Option<Signal>,
    is_ending: bool,
    timers: Vec<(Instant, TimerAction)>,
    stopped: stopped::StopMonitor,
}

impl Job {
    pub fn new(processes: Vec<Process>, pmi: Server) -> Self {
        let running = processes.iter().enumerate().map(|(pe, p)| (p.id.as_raw(), pe)).collect();
        Self {
            processes,
            running,
            pmi,
            outcome: None,
            first_exited: None,
            interrupted: None,
            is_ending: false,
            timers: Vec::new(),
            stopped: stopped::StopMonitor::default(),
        }
    }

    /// Returns when every PE has exited.
    pub fn run(&mut self, signals: &Signals, limit: Option<Duration>) -> Result<()> {
        const SIGNALS: u64 = u64::MAX;
        const LISTENER: u64 = u64::MAX - 1;
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        epoll.add(signals, EpollEvent::new(EpollFlags::EPOLLIN, SIGNALS))?;
        epoll.add(self.pmi.listener(), EpollEvent::new(EpollFlags::EPOLLIN, LISTENER))?;
        for (pe, socket) in self.pmi.sockets() {
            epoll.add(socket, EpollEvent::new(EpollFlags::EPOLLIN, pe as u64))?;
        }
        if let Some(limit) = limit {
            self.after(limit, TimerAction::TimeOut(limit));
        }
        let mut events = [EpollEvent::empty(); 64];
        while !self.running.is_empty() {
            let timeout = match self.timers.iter().map(|(due, _)| *due).min() {
                Some(due) => {
                    let left = due.saturating_duration_since(Instant::now()).as_millis() + 1;
                    left.try_into().unwrap_or(EpollTimeout::MAX)
                }
                None => EpollTimeout::NONE,
            };
            let count = match epoll.wait(&mut events, timeout) {
                Err(nix::Error::EINTR) => 0,
                count => count?,
            };
            for event in &events[..count] {
                match event.data() {
                    SIGNALS => {
                        while let Some(signal) = signals.next() {
                            self.on_signal(signal);
                        }
                    }
                    LISTENER => {
                        if let Some((pe, socket)) = self.pmi.reconnect() {
                            epoll.add(socket, EpollEvent::new(EpollFlags::EPOLLIN, pe as u64))?;
                        }
                    }
                    pe => self.serve(pe as usize),
                }
            }
            if let Some(pe) = self.first_exited.filter(|_| self.pmi.is_in_barrier()) {
                self.fail(
                    1,
                    Some(format!("PE {pe} exited, but the others wait for it to initialize")),
                );
            }
            self.run_due_timers();
        }
        Ok(())
    }

    pub fn outcome(&mut self) -> Option<JobOutcome> {
        self.outcome.take()
    }

    fn serve(&mut self, pe: usize) {
        let before = self.pmi.process(pe);
        self.pmi.serve(pe);
        if let Some(process) = self.pmi.process(pe)
            && Some(process) != before
            && process != self.processes[pe].id.as_raw()
        {
            self.watch(process, pe);
        }
        if let PeState::Aborted(status) = self.pmi.state(pe) {
            let cause =
                (status != 0).then(|| format!("PE {pe} ended the job with status {status}"));
            self.fail(status as u8, cause);
        }
    }

    fn watch(&mut self, process: i32, pe: usize) {
        if self.stopped.is_idle() {
            self.after(stopped::PERIOD, TimerAction::PollStopped);
        }
        self.stopped.add(process, pe, process == self.processes[pe].id.as_raw());
    }

    fn report_stopped(&mut self) {
        for (pe, process) in self.stopped.poll().into_iter().filter(|_| !self.is_ending) {
            say(format_args!(
                "oshrun: PE {pe} is stopped, and the job waits for it; `kill -CONT {process}` resumes it"
            ));
        }
        if !self.stopped.is_idle() {
            self.after(stopped::PERIOD, TimerAction::PollStopped);
        }
    }

    /// Tells the user where each PE is, unless none has started the library.
    fn report_where(&self, reason: std::fmt::Arguments) {
        let in_state =
            |state| (0..self.processes.len()).filter(move |&pe| self.pmi.state(pe) == state);
        let absent: Vec<_> = in_state(PeState::Uninitialized).collect();
        let report = if absent.len() == self.processes.len() {
            return;
        } else if absent.is_empty() {
            let processes = (0..self.processes.len()).filter_map(|pe| self.pmi.process(pe));
            // A program that uses OpenSHMEM and MPI's windows has an engine for each.
            let jobs = RunningJob::among(processes.map(|process| process as u32));
            jobs.first().map(RunningJob::survey)
        } else {
            let waiting: Vec<_> = in_state(PeState::Initialized).collect();
            let [absent, waiting] = [absent, waiting].map(|pes| name_pes(&pes));
            Some(format!(
                "\n  {absent} has not initialized the library\n  {waiting} waits for that"
            ))
        };
        if let Some(report) = report {
            say(format_args!("oshrun: {reason}. Its PEs are here:{report}"));
        }
    }

    fn time_out(&mut self, limit: Duration) {
        let reason = format!("the job has run for {} s", limit.as_secs_f64());
        self.report_where(format_args!("{reason}"));
        let cause = Some(format!("{reason}, so --timeout has ended it"));
        self.outcome.get_or_insert(JobOutcome { status: TIMED_OUT, cause });
        self.is_ending = true;
        self.signal(SIGTERM, |_| true);
        self.after(KILL_DELAY_AFTER_SIGNAL, TimerAction::KillAll);
    }

    fn on_signal(&mut self, signal: Signal) {
        if [SIGINT, SIGTERM].contains(&signal) && !self.is_ending {
            self.report_where(format_args!("the job is being ended by {signal}"));
        }
        match signal {
            SIGCHLD => self.reap(),
            SIGTSTP => {
                self.signal(SIGTSTP, |_| true);
                let _ = raise(SIGSTOP);
            }
            // A second Ctrl-C kills the job at once.
            SIGINT if self.interrupted.is_some() => self.signal(SIGKILL, |_| true),
            _ => self.signal(signal, |_| true),
        }
        if ENDING.contains(&signal) && self.interrupted.is_none() {
            (self.interrupted, self.is_ending) = (Some(signal), true);
            self.after(KILL_DELAY_AFTER_SIGNAL, TimerAction::KillAll);
        }
    }

    fn reap(&mut self) {
        let mut status = 0;
        let flags = libc::WNOHANG | libc::WUNTRACED;
        // SAFETY: the call only fills in `status`. The wrapper in `nix` loses real-time signals.
        while let id @ 1.. = unsafe { libc::waitpid(-1, &mut status, flags) } {
            if let Some(number) = ExitStatus::from_raw(status).stopped_signal() {
                let is_terminal = [SIGTTIN, SIGTTOU].map(|signal| signal as i32).contains(&number);
                let Some(&pe) = self.running.get(&id) else { continue };
                if is_terminal {
                    let cause =
                        "used the terminal itself; only PE 0 can read, and only standard input";
                    self.fail(128 + number as u8, Some(format!("PE {pe} {cause}")));
                } else {
                    self.watch(id, pe);
                }
            } else if let Some(pe) = self.running.remove(&id) {
                // Handle the PE's last PMI messages first, since a finalize or an abort changes
                // what its exit means.
                self.serve(pe);
                self.on_exit(pe, ExitStatus::from_raw(status));
            }
        }
    }

    fn on_exit(&mut self, pe: usize, exit: ExitStatus) {
        self.first_exited.get_or_insert(pe);
        let state = self.pmi.state(pe);
        match (exit.signal(), exit.code().unwrap_or_default() as u8) {
            (Some(number), _) => match self.interrupted {
                Some(signal) => {
                    self.fail(128 + signal as u8, Some(format!("the job was ended by {signal}")))
                }
                // SIGPIPE means that the reader of the output has gone. As in a shell pipeline,
                // that needs no message.
                None if number == SIGPIPE as i32 => self.fail(128 + number as u8, None),
                None => self.fail(
                    128 + number as u8,
                    Some(format!("PE {pe} was killed by {}", name(number))),
                ),
            },
            // Old programs never finalize, so this is not a failure. If a peer does wait for this
            // PE, that peer notices the exit and ends the job.
            (None, 0) if state == PeState::Initialized => {
                self.after(EARLY_EXIT_WARNING_DELAY, TimerAction::WarnOfEarlyExit(pe))
            }
            (None, 0) => {}
            (None, status) => {
                let early = if state == PeState::Initialized { " without finalizing" } else { "" };
                let cause = Some(format!("PE {pe} exited with status {status}{early}"));
                if state == PeState::Finalized {
                    self.outcome.get_or_insert(JobOutcome { status, cause });
                } else {
                    self.fail(status, cause);
                }
            }
        }
    }

    /// Starts to end the job. The first status and cause that were recorded are the ones reported.
    fn fail(&mut self, status: u8, cause: Option<String>) {
        self.outcome.get_or_insert(JobOutcome { status, cause });
        if !std::mem::replace(&mut self.is_ending, true) {
            self.after(TERM_DELAY, TimerAction::SignalOthers(SIGTERM));
            self.after(KILL_DELAY, TimerAction::SignalOthers(SIGKILL));
            self.after(EXIT_HANDLER_TIMEOUT, TimerAction::KillAll);
        }
    }

    fn after(&mut self, delay: Duration, action: TimerAction) {
        self.timers.push((Instant::now() + delay, action));
    }

    fn run_due_timers(&mut self) {
        let now = Instant::now();
        while let Some(index) = self.timers.iter().position(|(due, _)| *due <= now) {
            match self.timers.remove(index).1 {
                TimerAction::SignalOthers(signal) => {
                    self.signal(signal, |pe| !matches!(self.pmi.state(pe), PeState::Aborted(_)));
                }
                TimerAction::KillAll => self.signal(SIGKILL, |_| true),
                TimerAction::PollStopped => self.report_stopped(),
                TimerAction::TimeOut(_) | TimerAction::WarnOfEarlyExit(_) if self.is_ending => {}
                TimerAction::TimeOut(limit) => self.time_out(limit),
                TimerAction::WarnOfEarlyExit(pe) => {
                    say(format_args!(
                        "oshrun: PE {pe} exited without finalizing; waiting for the others"
                    ));
                    self.timers
                        .retain(|(_, action)| !matches!(action, TimerAction::WarnOfEarlyExit(_)));
                }
            }
        }
    }

    /// Signals the process group of each chosen PE. A PE that has been reaped is skipped, because
    /// its group id could have been reused.
    fn signal(&self, signal: Signal, is_chosen: impl Fn(usize) -> bool) {
        for &pe in self.running.values().filter(|&&pe| is_chosen(pe)) {
            let _ = killpg(self.processes[pe].id, signal);
        }
    }
}

fn name(number: i32) -> String {
    match Signal::try_from(number) {
        Ok(SIGSEGV) => format!("signal {number} (SIGSEGV, a segmentation fault)"),
        Ok(SIGKILL) => format!("signal {number} (SIGKILL, from a person or for lack of memory)"),
        Ok(signal) => format!("signal {number} ({signal})"),
        Err(_) => format!("signal {number}"),
    }
}
