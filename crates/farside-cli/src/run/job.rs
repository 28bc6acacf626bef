//! Watching a running job, and deciding when and how it ends.

use super::pmi::{Server, Stage};
use super::signals::{ENDING, Signals};
use super::spawn::Process;
use super::stopped;
use anyhow::Result;
use farside_core::api::say;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::signal::{Signal, Signal::*, killpg, raise};
use std::collections::HashMap;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

/// From a failure to SIGTERM. Other PEs may be about to say what is wrong, and exit by themselves.
const LAST_WORDS: Duration = Duration::from_millis(200);
/// From a failure to SIGKILL.
const GRACE: Duration = Duration::from_millis(600);
/// From a signal that ends the job to SIGKILL.
const SIGNAL_GRACE: Duration = Duration::from_secs(2);
/// What a PE that has asked for the job's end gets for its exit handlers.
const EXIT_HANDLERS: Duration = Duration::from_secs(10);
/// How long others may outlive a PE that did not finalize before the user is told.
const PATIENCE: Duration = Duration::from_secs(2);

/// The job's status, if it is not plain success, and what to tell the user.
pub struct Verdict {
    pub status: u8,
    pub cause: Option<String>,
}

enum Step {
    /// Signal the PEs that have not asked for the end themselves.
    SignalOthers(Signal),
    KillAll,
    /// Say that this PE left early.
    Mention(usize),
    LookForStopped,
}

pub struct Job {
    processes: Vec<Process>,
    /// The PE of each process that has not been reaped.
    running: HashMap<i32, usize>,
    pmi: Server,
    verdict: Option<Verdict>,
    /// The first PE to exit.
    first_gone: Option<usize>,
    /// The signal from outside that asked the job to end.
    interrupted: Option<Signal>,
    is_ending: bool,
    schedule: Vec<(Instant, Step)>,
    stopped: stopped::Watch,
}

impl Job {
    pub fn new(processes: Vec<Process>, pmi: Server) -> Self {
        let running = processes.iter().enumerate().map(|(pe, p)| (p.id.as_raw(), pe)).collect();
        let (verdict, first_gone, interrupted, is_ending, schedule, stopped) = Default::default();
        Self {
            processes,
            running,
            pmi,
            verdict,
            first_gone,
            interrupted,
            is_ending,
            schedule,
            stopped,
        }
    }

    /// Returns when every PE has exited.
    pub fn run(&mut self, signals: &Signals) -> Result<()> {
        const SIGNALS: u64 = u64::MAX;
        const LISTENER: u64 = u64::MAX - 1;
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        epoll.add(signals, EpollEvent::new(EpollFlags::EPOLLIN, SIGNALS))?;
        epoll.add(self.pmi.listener(), EpollEvent::new(EpollFlags::EPOLLIN, LISTENER))?;
        for (pe, socket) in self.pmi.sockets() {
            epoll.add(socket, EpollEvent::new(EpollFlags::EPOLLIN, pe as u64))?;
        }
        let mut events = [EpollEvent::empty(); 64];
        while !self.running.is_empty() {
            let timeout = match self.schedule.iter().map(|(due, _)| *due).min() {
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
                        std::iter::from_fn(|| signals.next()).for_each(|s| self.on_signal(s))
                    }
                    LISTENER => {
                        if let Some((pe, socket)) = self.pmi.reconnect() {
                            epoll.add(socket, EpollEvent::new(EpollFlags::EPOLLIN, pe as u64))?;
                        }
                    }
                    pe => self.serve(pe as usize),
                }
            }
            if let Some(pe) = self.first_gone.filter(|_| self.pmi.is_in_barrier()) {
                self.fail(
                    1,
                    Some(format!("PE {pe} exited, but the others wait for it to initialize")),
                );
            }
            self.take_due_steps();
        }
        Ok(())
    }

    pub fn verdict(&mut self) -> Option<Verdict> {
        self.verdict.take()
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
        if let Stage::Aborted(status) = self.pmi.stage(pe) {
            let cause =
                (status != 0).then(|| format!("PE {pe} ended the job with status {status}"));
            self.fail(status as u8, cause);
        }
    }

    fn watch(&mut self, process: i32, pe: usize) {
        if self.stopped.is_idle() {
            self.after(stopped::PERIOD, Step::LookForStopped);
        }
        self.stopped.add(process, pe, process == self.processes[pe].id.as_raw());
    }

    fn name_stopped(&mut self) {
        for (pe, process) in self.stopped.look().into_iter().filter(|_| !self.is_ending) {
            say(format_args!(
                "oshrun: PE {pe} is stopped, and the job waits for it; `kill -CONT {process}` resumes it"
            ));
        }
        if !self.stopped.is_idle() {
            self.after(stopped::PERIOD, Step::LookForStopped);
        }
    }

    fn on_signal(&mut self, signal: Signal) {
        match signal {
            SIGCHLD => self.reap(),
            SIGTSTP => {
                self.signal(SIGTSTP, |_| true);
                let _ = raise(SIGSTOP);
            }
            // A second Ctrl-C means now.
            SIGINT if self.interrupted.is_some() => self.signal(SIGKILL, |_| true),
            _ => self.signal(signal, |_| true),
        }
        if ENDING.contains(&signal) && self.interrupted.is_none() {
            (self.interrupted, self.is_ending) = (Some(signal), true);
            self.after(SIGNAL_GRACE, Step::KillAll);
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
                // What it said before it went comes first.
                self.serve(pe);
                self.on_exit(pe, ExitStatus::from_raw(status));
            }
        }
    }

    fn on_exit(&mut self, pe: usize, exit: ExitStatus) {
        self.first_gone.get_or_insert(pe);
        let stage = self.pmi.stage(pe);
        match (exit.signal(), exit.code().unwrap_or_default() as u8) {
            (Some(number), _) => match self.interrupted {
                Some(signal) => {
                    self.fail(128 + signal as u8, Some(format!("the job was ended by {signal}")))
                }
                // As for any command in a pipeline, a reader that has gone is not worth a message.
                None if number == SIGPIPE as i32 => self.fail(128 + number as u8, None),
                None => self.fail(
                    128 + number as u8,
                    Some(format!("PE {pe} was killed by {}", name(number))),
                ),
            },
            // Old programs never finalize. If a peer does need this PE, its waiter ends the job.
            (None, 0) if stage == Stage::Initialized => self.after(PATIENCE, Step::Mention(pe)),
            (None, 0) => {}
            (None, status) => {
                let early = if stage == Stage::Initialized { " without finalizing" } else { "" };
                let cause = Some(format!("PE {pe} exited with status {status}{early}"));
                if stage == Stage::Finalized {
                    self.verdict.get_or_insert(Verdict { status, cause });
                } else {
                    self.fail(status, cause);
                }
            }
        }
    }

    /// Ends the job, with this verdict unless it has one.
    fn fail(&mut self, status: u8, cause: Option<String>) {
        self.verdict.get_or_insert(Verdict { status, cause });
        if !std::mem::replace(&mut self.is_ending, true) {
            self.after(LAST_WORDS, Step::SignalOthers(SIGTERM));
            self.after(GRACE, Step::SignalOthers(SIGKILL));
            self.after(EXIT_HANDLERS, Step::KillAll);
        }
    }

    fn after(&mut self, delay: Duration, step: Step) {
        self.schedule.push((Instant::now() + delay, step));
    }

    fn take_due_steps(&mut self) {
        let now = Instant::now();
        while let Some(index) = self.schedule.iter().position(|(due, _)| *due <= now) {
            match self.schedule.remove(index).1 {
                Step::SignalOthers(signal) => {
                    self.signal(signal, |pe| !matches!(self.pmi.stage(pe), Stage::Aborted(_)));
                }
                Step::KillAll => self.signal(SIGKILL, |_| true),
                Step::LookForStopped => self.name_stopped(),
                Step::Mention(_) if self.is_ending => {}
                Step::Mention(pe) => {
                    say(format_args!(
                        "oshrun: PE {pe} exited without finalizing; waiting for the others"
                    ));
                    self.schedule.retain(|(_, step)| !matches!(step, Step::Mention(_)));
                }
            }
        }
    }

    /// A group is signalled only until its leader is reaped, while its id cannot be reused.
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
